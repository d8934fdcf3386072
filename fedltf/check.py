"""`fedltf check`: what the data holds, and what is wrong with it."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedltf.display import Display
from fedltf_core.data.checks import check_dataset, per_class
from fedltf_core.data.dataset import NO_LABEL
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError
from fedltf_core.events import listening, printable, table
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from fedltf_core.storage.files import FORMAT_VERSION

_MOST_COLUMNS = 12


def check_data(overrides: Sequence[str], *, as_json: bool) -> None:
    """Print the findings. After that, raise DataError if a run would refuse the data."""
    settings = resolve_settings([*overrides, NO_RUN_FOLDER], base_dir=Path.cwd())
    with Display(quiet=as_json) as display, listening(display.show_progress):
        dataset = load_dataset.__wrapped__(settings.data)
    review = check_dataset(dataset, settings)
    found: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "classes": list(dataset.classes),
        "sites": [
            {
                "name": name,
                "images": len(share.rows),
                "per_class": per_class(share.given_labels, dataset.classes),
                "unlabelled": int((share.given_labels == NO_LABEL).sum()),
            }
            for name, share in review.shares.items()
        ],
        "test": {
            "images": len(dataset.test),
            "per_class": per_class(dataset.test.labels, dataset.classes),
        },
        "preprocessing": vars(dataset.preprocessing),
        "problems": [{"path": each.path, "problem": each.problem} for each in review.problems],
        "notes": list(dataset.findings.notes),
        "warnings": review.warnings,
    }
    print(json.dumps(found, indent=2) if as_json else printable(_as_text(found)))
    if review.refusal:
        raise DataError(review.refusal)


def _as_text(found: dict[str, Any]) -> str:
    holders = [
        *found["sites"],
        *([{**found["test"], "name": "(test)"}] if found["test"]["images"] else []),
    ]
    blocks = []
    for start in range(0, len(holders), _MOST_COLUMNS):
        part = holders[start : start + _MOST_COLUMNS]
        rows = [[name, *(each["per_class"][name] for each in part)] for name in found["classes"]]
        if any(each.get("unlabelled") for each in part):
            rows.append(["(no label)", *(each.get("unlabelled", 0) for each in part)])
        rows.append(["(all)", *(each["images"] for each in part)])
        blocks.append(table(["Class", *(each["name"] for each in part)], rows))
    form = found["preprocessing"]
    deep = (
        f"; {form['white_level']} is white in images of over 8 bits" if form["white_level"] else ""
    )
    lines = [
        f"Images become {form['image_size']} px {'grey' if form['channels'] == 1 else 'colour'} "
        f"squares ({form['fit']}){deep}.",
        *found["notes"],
        *(f"Warning: {warning}" for warning in found["warnings"]),
    ]
    problems = [f"{each['path']}: {each['problem']}" for each in found["problems"]]
    heading = f"Problems: {len(problems):,}" if problems else "No problems found."
    return "\n\n".join([*blocks, "\n".join(lines), "\n".join([heading, *problems])])
