"""`fedltf audit`: rank suspect labels with a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.arguments import Model, Overrides
from fedltf.cli.exits import exit_codes


def audit(
    model: Model,
    out: Annotated[
        Path, typer.Option(metavar="CSV", help="The list; a page is written beside it.")
    ],
    overrides: Overrides = None,
) -> None:
    """Rank the data's suspect labels with a trained model, worst first."""
    with exit_codes():
        from fedltf.saved_model.audit import audit_labels

        audit_labels(model, overrides or [], out)
