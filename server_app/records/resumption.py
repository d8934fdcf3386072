"""The summary that a resumed run goes on with."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from server_app.records.summary import Summary


def resumed_summary(
    fresh: Summary, saved: Summary | None, on_disk: Mapping[str, Any], damaged: Sequence[str]
) -> tuple[Summary, list[str]]:
    """Return the summary, with this resume noted in it, and what to warn of.

    Args:
        fresh: What a new run on this machine would start with.
        saved: The checkpoint's, if there is one.
        on_disk: The content of summary.json, which has what was said after that checkpoint.
        damaged: The names of later checkpoints that could not be read.
    """
    summary, warnings = fresh, []
    if saved:
        summary = saved.model_copy(update={"hardware": fresh.hardware})
        summary.warnings = list(dict.fromkeys([*saved.warnings, *on_disk.get("warnings", [])]))
        if saved.hardware != fresh.hardware:
            warnings.append(
                f"The run was on {saved.hardware}, and goes on with {fresh.hardware}, "
                "which rounds differently."
            )
    last = summary.phases[-1] if summary.phases else None
    where = f"after {last.name} round {last.rounds}" if last else "from the start"
    interrupted = on_disk.get("status") == "interrupted"
    why = on_disk.get("error") or (
        "it was interrupted" if interrupted else "its process was killed"
    )
    summary.resumes = [*on_disk.get("resumes", []), f"Resumed {where}: {why}"]
    emit(Event("note", f"Going on {where}."))
    if damaged:
        warnings.append(f"{format_names(damaged)} is damaged, so the run goes on {where}.")
    return summary, warnings
