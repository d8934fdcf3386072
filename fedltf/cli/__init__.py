"""The command line. Commands import what they need, so that --help is instant."""

from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.commands import deploy
from fedltf.cli.exits import exit_codes
from fedltf_core import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(deploy.app, name="deploy")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fedltf {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Train one image classifier across sites whose labels are often wrong."""


Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OVERRIDE]...", help="key=value, such as data=folder data.path=images"),
]
Model = Annotated[Path, typer.Argument(help="A model file or a run folder.")]


@app.command()
def run(
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the resolved settings and phases; train nothing."),
    ] = False,
) -> None:
    """Train. With no overrides: FedLTF on the bundled sample, half its labels wrong."""
    with exit_codes():
        if dry_run:
            from fedltf.dry_run import describe_run

            print(describe_run(overrides or []))
        else:
            from fedltf import api

            api.run(*(overrides or []))


@app.command()
def resume(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as federation.min_sites=2"),
    ] = None,
) -> None:
    """Go on from a run's last finished round."""
    with exit_codes():
        from fedltf import api

        api.resume(folder, *(overrides or []))


@app.command("list")
def list_choices() -> None:
    """Show every choice of every group."""
    from fedltf.compare.experiment import EXPERIMENTS
    from fedltf_core.settings.catalogue import GROUPS, choices, described_in

    groups = {group: choices(group) for group in GROUPS} | {"experiment": described_in(EXPERIMENTS)}
    for group, described in groups.items():
        for choice, description in described.items():
            print(f"{f'{group}={choice}':36}{description}")
        print()
    print("`fedltf run --dry-run` shows the other settings. experiment= is for `fedltf compare`.")


@app.command()
def predict(
    model: Model,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Images, or folders of them.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Write the table here instead of printing it."),
    ] = None,
) -> None:
    """Label images with a trained model. Columns: path, label, confidence."""
    with exit_codes():
        from fedltf.saved_model.predict import predict_files

        predict_files(model, paths, out)


@app.command()
def check(
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Count the data's images by site and class, and list its problems. Trains nothing."""
    with exit_codes():
        from fedltf.check import check_data

        check_data(overrides or [], as_json=as_json)


@app.command()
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


@app.command()
def compare(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as method=fedavg,fedltf seed=0,1,2"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and estimate their time.")
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="How many runs to train at once.")] = 1,
) -> None:
    """Run every combination of comma lists, or experiment=NAME, and write tables and a report."""
    with exit_codes():
        from fedltf.compare import compare_runs

        compare_runs(overrides or [], dry_run=dry_run, jobs=jobs)


@app.command()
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


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")],
) -> None:
    """Write a run's report.html again."""
    with exit_codes():
        from fedltf.report import report_run

        report_run(folder)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    form: Annotated[str, typer.Option("--format", metavar="onnx", help="The format.")] = "onnx",
) -> None:
    """Write a model as ONNX, with its normalisation and class names inside."""
    with exit_codes():
        from fedltf.saved_model.export import export_model

        export_model(model, form, out)
