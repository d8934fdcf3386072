"""`fedltf check`: what the data holds, and what is wrong with it."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from fedltf.cli.common import exit_codes, with_a_reading
from fedltf_core.errors import DataError
from fedltf_core.events import format_table, listening, printable

_MAX_COLUMNS = 12


def check(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH] [OVERRIDE]...", help="A folder or a table, as for train, and key=value."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    page: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a page of a few images of each class and site."),
    ] = None,
) -> None:
    """Count the data's images by site and class, and list its problems. Trains nothing."""
    first, *rest = arguments or [""]
    path = first if first and ("=" not in first or os.path.exists(first)) else None
    options = [*["--json"] * as_json, *["--page", str(page)] * bool(page)]
    with exit_codes():
        with_a_reading(
            ["check", *([path] if path else []), *options],
            rest if path else arguments or [],
            partial(_check_data, path=path, as_json=as_json, page=page),
        )


def _check_data(
    overrides: Sequence[str], *, path: str | None, as_json: bool, page: Path | None
) -> None:
    """Print the findings. After that, raise DataError if a run would refuse the data."""
    from fedltf.autoconfig.overrides import reading_overrides
    from fedltf.display import Display
    from fedltf.review.pictures import refuse_target, write_samples
    from fedltf_core.data.checks import check_dataset
    from fedltf_core.data.dataset import NO_LABEL
    from fedltf_core.data.sources import load_dataset
    from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
    from fedltf_core.storage.files import FORMAT_VERSION

    if page:
        refuse_target(page)
    with Display(quiet=as_json) as display, listening(display.show_progress):
        if path:
            overrides = reading_overrides(
                Path(os.path.realpath(os.path.expanduser(path))), overrides
            )
        settings = resolve_settings([*overrides, NO_RUN_FOLDER], base_dir=Path.cwd())
        dataset = load_dataset(settings.data)
    checked = check_dataset(dataset, settings)
    findings: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "classes": list(dataset.classes),
        "predicts": dataset.predicts,
        "sites": [
            {
                "name": name,
                "images": len(share.rows),
                "per_class": dataset.target.per_class(share.given_labels),
                "unlabelled": int((share.given_labels == NO_LABEL).sum()),
            }
            for name, share in checked.shares.items()
        ],
        "test": {
            "images": len(dataset.test),
            "per_class": dataset.target.per_class(dataset.test.labels),
        },
        "preprocessing": dataset.preprocessing.as_dict(),
        "problems": [{"path": each.path, "problem": each.problem} for each in checked.problems],
        "notes": checked.notes,
        "warnings": checked.warnings,
    }
    print(json.dumps(findings, indent=2) if as_json else printable(_as_text(findings)))
    if page and checked.shares:
        write_samples(page, dataset, checked.shares)
    if checked.refusal:
        raise DataError(checked.refusal)


def _as_text(findings: dict[str, Any]) -> str:
    """Lay out the counts, a column for each site, and then the notes and the problems."""
    columns = [
        *findings["sites"],
        *([{**findings["test"], "name": "(test)"}] if findings["test"]["images"] else []),
    ]
    blocks = []
    for start in range(0, len(columns), _MAX_COLUMNS):
        block = columns[start : start + _MAX_COLUMNS]
        rows = [
            [name, *(each["per_class"][name] for each in block)] for name in findings["classes"]
        ]
        if any(each.get("unlabelled") for each in block):
            rows.append(["(no label)", *(each.get("unlabelled", 0) for each in block)])
        rows.append(["(all)", *(each["images"] for each in block)])
        blocks.append(format_table(["Class", *(each["name"] for each in block)], rows))
    preprocessing = findings["preprocessing"]
    white, colour = preprocessing["white_level"], preprocessing["channels"] != 1
    depth = f"; {white} is white in images of over 8 bits" if white else ""
    if ends := preprocessing.get("float_range"):
        depth += f"; floats and signed integers run from {ends[0]:g} to {ends[1]:g}"
    if window := preprocessing.get("window"):
        depth += f"; the window has centre {window[0]:g} and width {window[1]:g}"
    lines = [
        f"Images become {preprocessing['image_size']} px {'colour' if colour else 'grey'} "
        f"squares ({preprocessing['fit']}){depth}.",
        *findings["notes"],
        *(f"Warning: {warning}" for warning in findings["warnings"]),
    ]
    problems = [f"{each['path']}: {each['problem']}" for each in findings["problems"]]
    heading = f"Problems: {len(problems):,}" if problems else "No problems found."
    return "\n\n".join([*blocks, "\n".join(lines), "\n".join([heading, *problems])])
