"""`fedltf predict`: label image files with a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.arguments import Model
from fedltf.cli.exits import exit_codes


def predict(
    model: Model,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Images, or folders of them.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Write the table here instead of printing it."),
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column probability_CLASS for each class.")
    ] = False,
    min_confidence: Annotated[
        float | None,
        typer.Option(metavar="P", help="Leave the label blank below this confidence, 0 to 1."),
    ] = None,
    sensitivity: Annotated[
        list[str] | None,
        typer.Option(metavar="CLASS=P", help="Find this share of a class, as in defect=0.95."),
    ] = None,
    answer_all: Annotated[
        bool, typer.Option("--answer-all", help="Label unfamiliar images too.")
    ] = False,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
) -> None:
    """Label images with a trained model. Columns: path, label, confidence, unfamiliar, problem."""
    with exit_codes():
        from fedltf.saved_model.predict import predict_files

        predict_files(
            model,
            paths,
            out,
            probabilities=probabilities,
            min_confidence=min_confidence,
            sensitivity=sensitivity or (),
            answer_all=answer_all,
            device=device,
        )
