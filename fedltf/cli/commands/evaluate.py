"""`fedltf evaluate`: score a trained model."""

from typing import Annotated

import typer

from fedltf.cli.arguments import Model, Overrides
from fedltf.cli.exits import exit_codes


def evaluate(
    model: Model,
    overrides: Overrides = None,
    protocol: Annotated[
        str | None,
        typer.Option(metavar="linear|semi|finetune", help="Judge the encoder, by training on it."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a trained model on its run's test set, or on the data that is named."""
    with exit_codes():
        from fedltf.saved_model.evaluate import print_evaluation

        print_evaluation(model, overrides or [], protocol, as_json=as_json)
