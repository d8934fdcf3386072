"""The commands, apart from `check` and `deploy`. Each imports its work only when it runs."""

import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedltf.cli.common import Model, Overrides, RunPath, exit_codes, with_a_reading
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.events import DRY_RUN_ENDED, listening, printable


def train(
    path: Annotated[Path, typer.Argument(help="A folder of images, or a table of labels.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="key=value, such as data.test=test-images"),
    ] = None,
    from_run: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Take this run's settings and its reviews."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the reading and the plan; train nothing.")
    ] = False,
) -> None:
    """Train on your own images, with the settings that suit them."""

    def act(given: Sequence[str]) -> None:
        from fedltf import api

        if dry_run:
            print(describe_run(api.choose_overrides(path, given, from_run), with_settings=False))
        else:
            api.train(path, *given, from_run=from_run)

    options = [*["--from", str(from_run)] * bool(from_run), *["--dry-run"] * dry_run]
    with exit_codes():
        with_a_reading(["train", str(path), *options], overrides or [], act)


class Goal(StrEnum):
    LABELS = "labels"
    MODEL = "model"


def review(
    folder: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run's folder, or a deployed site's.")
    ],
    goal: Annotated[
        Goal | None,
        typer.Option(
            help="labels, the default, shows the likeliest errors first; model shows the images "
            "that the model is least sure of."
        ),
    ] = None,
    spot_check: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Measure the true accuracy on N held-out images."),
    ] = None,
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the corrected label table, and serve no page."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --export replace a file that exists.")
    ] = False,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 0,
    no_browser: Annotated[
        bool, typer.Option("--no-browser", help="Only print the page's address.")
    ] = False,
) -> None:
    """Check labels on a page in the browser, or measure the true accuracy."""
    with exit_codes():
        options = {"--goal": goal, "--spot-check": spot_check, "--export": export}
        if len(given := [name for name, value in options.items() if value]) > 1:
            raise SettingsError(f"{' and '.join(given)} do different things. Give one at a time.")
        from fedltf.review import server

        if export:
            said = server.export(folder, export.expanduser(), overwrite=overwrite)
            print(printable("\n".join(said)), file=sys.stderr)
        else:
            server.serve(
                folder,
                goal="model" if goal == Goal.MODEL else "labels",
                spot_check=spot_check,
                port=port,
                browser=not no_browser,
            )


def run(
    overrides: Overrides = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print the resolved settings and phases; train nothing."),
    ] = False,
) -> None:
    """Train. With no overrides: FedLTF on the bundled sample, half its labels wrong."""

    def act(given: Sequence[str]) -> None:
        if dry_run:
            print(describe_run(given))
        else:
            from fedltf import api

            api.run(*given)

    with exit_codes():
        with_a_reading(["run", *["--dry-run"] * dry_run], overrides or [], act)


def describe_run(overrides: Sequence[str], *, with_settings: bool = True) -> str:
    """Make a run's checks, short of a download, and leave no run folder."""
    from fedltf_core.settings.resolve import resolve_settings

    # Before PyTorch is loaded, so that a typo is refused at once.
    settings = resolve_settings(overrides, base_dir=Path.cwd())
    from fedltf_core.data.sources import must_fetch
    from fedltf_core.settings.privacy import PrivacyStatement
    from server_app.planning.plan import phases_text, plan_text
    from server_app.planning.preflight import check_machine, preflight
    from server_app.planning.privacy import epsilon_warnings_before_download
    from server_app.records.run_folder import settings_yaml
    from server_app.records.sentences import privacy_line

    if fetched := must_fetch(settings):
        check_machine(settings)
        text = f"{phases_text(settings)}\n\nThe run would download {fetched} first.\n"
        if settings.privacy.secure_aggregation or settings.is_private:
            text = f"Privacy  {privacy_line(PrivacyStatement.of(settings))}\n\n{text}"
        text += "".join(f"Warning: {each}\n" for each in epsilon_warnings_before_download(settings))
    else:
        plan = preflight(settings)
        settings = plan.settings
        text = plan_text(plan) + "".join(f"Warning: {each}\n" for each in plan.warnings)
    shown = f"{settings_yaml(settings)}\n" if with_settings else ""
    return printable(f"{shown}{text}\n{DRY_RUN_ENDED}")


def resume(
    folder: RunPath,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OVERRIDE]...", help="Such as federation.min_sites=2"),
    ] = None,
) -> None:
    """Go on from a run's last finished round."""
    with exit_codes():
        from fedltf import api

        api.resume(folder, *(overrides or []))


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


def report(folder: RunPath) -> None:
    """Write a run's report.html again."""
    with exit_codes():
        from fedltf.review.spot_check import spot_check_of
        from fedltf_core.storage.page import REPORT_FILE
        from server_app.records.run_folder import RunFolder
        from server_app.report.run_report import draw_again

        run = RunFolder(folder.expanduser().resolve())
        try:
            with listening(lambda event: print(event.plain(), file=sys.stderr)):
                draw_again(run, spot_check_of(run))
        except OSError as error:
            raise DataError(
                f"{run.path} cannot be written ({error.strerror}). Copy it to where you may write."
            ) from error
        print(printable(str(run.path / REPORT_FILE)))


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
