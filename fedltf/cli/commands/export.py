"""`fedltf export`: write a trained model as ONNX."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.arguments import Model
from fedltf.cli.exits import exit_codes


def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    file_format: Annotated[
        str, typer.Option("--format", metavar="onnx", help="The format.")
    ] = "onnx",
) -> None:
    """Write a model as ONNX, with its normalisation and class names inside."""
    with exit_codes():
        from fedltf.saved_model.export import export_model

        export_model(model, file_format, out)
