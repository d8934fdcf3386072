"""The plan and the closing table, as plain text that any runtime's log can carry."""

from collections.abc import Sequence
from pathlib import Path

from fedltf_core.events import clock
from fedltf_core.model_file import MODEL_FILE
from fedltf_core.settings.schema import Settings
from server_app.preflight import Plan
from server_app.summary import PhaseSummary, Summary

_MOST_SITES_LISTED = 24


def plan_text(plan: Plan) -> str:
    settings, model = plan.settings, plan.model
    images = sum(site.images for site in plan.sites)
    wrong = sum(site.images * (site.noise_rate or 0) for site in plan.sites) / images
    heading = (
        f"Method   {settings.method} on {model.architecture}, preset {settings.preset}, "
        f"seed {settings.seed}\n"
        f"Data     {settings.data.type}: {images:,} training and {len(plan.test.labels):,} test "
        f"images, {len(model.classes)} classes, {model.image_size} px\n"
        f"Sites    {len(plan.sites)}, {settings.partition.type}; noise {settings.noise.type}, "
        f"{wrong:.1%} of labels wrong\n"
        f"Runs on  {plan.hardware} ({settings.runtime})\n"
        f"Folder   {settings.output_dir}"
    )
    return "\n\n".join([heading, _sites_text(plan), phases_text(settings)]) + "\n"


def phases_text(settings: Settings) -> str:
    rows = [
        [name, p.rounds, p.local_epochs, p.batch_size, f"{p.optimizer} {p.lr:g} {p.schedule}"]
        for name, p in settings.phases.items()
    ]
    return table(["Phase", "Rounds", "Local epochs", "Batch", "Optimiser"], rows)


def closing_text(summary: Summary, folder: Path) -> str:
    rows = [
        [phase.name, phase.rounds, _accuracy(phase), _best(phase), clock(phase.seconds)]
        for phase in summary.phases
    ]
    lines = ["", table(["Phase", "Rounds", "Test accuracy", "Best round", "Time"], rows)]
    if any(phase.neighbour_accuracy is not None for phase in summary.phases):
        lines.append("* No classifier yet: a vote of each test image's nearest test images.")
    lines += [f"Warning: {warning}" for warning in summary.warnings[:5]]
    if len(summary.warnings) > 5:
        lines.append(f"{len(summary.warnings) - 5} more warnings are in summary.json.")
    lines += [
        "",
        f"Test accuracy {summary.test_accuracy:.2f}% after {clock(summary.seconds)}.",
        f"Model    {folder / MODEL_FILE}",
        f"Results  {folder / 'summary.json'}, beside metrics.jsonl and config.yaml",
    ]
    return "\n".join(lines)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align a table: the first column to the left, the others to the right."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in cells
    )


def _sites_text(plan: Plan) -> str:
    listed = plan.sites[:_MOST_SITES_LISTED]
    rows = [[site.name, f"{site.images:,}", f"{site.noise_rate:.1%}"] for site in listed]
    more = len(plan.sites) - len(listed)
    rest = f"\n... and {more} more, listed in summary.json" if more else ""
    return table(["Site", "Images", "Wrong labels"], rows) + rest


def _accuracy(phase: PhaseSummary) -> str:
    if phase.test_accuracy is not None:
        return f"{phase.test_accuracy:.2f}%"
    return "-" if phase.neighbour_accuracy is None else f"*{phase.neighbour_accuracy:.2f}%"


def _best(phase: PhaseSummary) -> str:
    return f"{phase.best_test_accuracy:.2f}% ({phase.best_round})" if phase.best_round else "-"
