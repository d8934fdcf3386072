"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDE]...", help="key=value, such as data=folder data.path=images"),
]
Model = Annotated[Path, typer.Argument(help="A model file or a run folder.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
