"""Start a run from Python."""

import hashlib
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedltf.deploy.layout import ServerFolder
from fedltf.display import Display
from fedltf.processes import NO_TELEMETRY
from fedltf.runtimes import run_config_of, run_in
from fedltf_core.errors import DivergedError, RunError
from fedltf_core.events import Event, emit, listening
from fedltf_core.settings.choices import FIRST_CHOICES, Given
from fedltf_core.settings.resolve import resolve_settings, resumed_settings, split_overrides
from fedltf_core.settings.schema import Settings
from server_app.records.run_status import holds_a_run, read_summary

DataFrame = Any  # That of pandas, which FedLTF does not need.


class RunResult(NamedTuple):
    """A completed run: the content of its summary.json, and its folder."""

    summary: dict[str, Any]
    folder: Path


def run(*overrides: str, quiet: bool = False) -> RunResult:
    """Train, as `fedltf run` does.

    Args:
        overrides: One `key=value` each, such as "noise.rate=0.4".
        quiet: Print nothing but warnings.

    Raises:
        SettingsError: The overrides cannot be run. Nothing was trained.
        DataError: The data is missing or damaged. Nothing was trained.
        RunError: The run started and failed.
    """
    with _with_own_folder(overrides) as settings:
        return _finish(settings, [*overrides, f"output_dir={settings.output_dir}"], quiet=quiet)


def train(
    path: str | os.PathLike[str] | DataFrame,
    *overrides: str,
    from_run: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> RunResult:
    """Train on your own images, as `fedltf train` does. It raises as `run` does.

    Args:
        path: A folder of images, or a table of labels as a file or a pandas DataFrame.
        overrides: One `key=value` each. They win over the settings that are chosen here.
        from_run: An earlier run's folder, whose settings and reviews are taken, as by `--from`.
        quiet: Print nothing but warnings.
    """
    if not isinstance(path, str | os.PathLike):
        path = _saved_table(path)
        if "data.path" not in split_overrides(overrides):
            root = from_run and _data_path_of(_absolute(from_run))
            overrides = (*overrides, f"data.path={root or Path.cwd()}")
    return run(*choose_overrides(path, overrides, from_run, quiet=quiet), quiet=quiet)


def choose_overrides(
    path: str | os.PathLike[str],
    overrides: Sequence[str],
    from_run: str | os.PathLike[str] | None,
    *,
    quiet: bool = False,
) -> list[str]:
    """Return the overrides of the run that `train` stands for, and print what was found."""
    os.environ.update(NO_TELEMETRY)
    from fedltf.autoconfig.earlier_run import repeat_overrides
    from fedltf.autoconfig.overrides import train_overrides

    with Display(quiet=quiet) as display, listening(display.show):
        if from_run is None:
            chosen = train_overrides(_absolute(path), overrides)
        else:
            chosen = repeat_overrides(_absolute(path), _absolute(from_run), overrides)
        emit(Event("note", f"This stands for:\n  {shlex.join(['fedltf', 'run', *chosen])}\n"))
    return chosen


def run_deployed(
    deployment: Path, overrides: Sequence[str], *, detach: bool = False, dry_run: bool = False
) -> None:
    """Train on a deployment. With `detach`, return as soon as the run is submitted."""
    os.environ.update(NO_TELEMETRY)
    from fedltf.runtimes.deploy import show_plan, submit

    given = Given(split_overrides(overrides), Path.cwd(), ServerFolder.of(deployment).path)
    # The server chooses the backbone, once it knows the sites. Any other lets the rest be checked.
    chosen = {} if given.names_public_data else given.with_any_backbone(FIRST_CHOICES)
    with _with_own_folder(given.joined(chosen), given.deployment) as settings:
        overrides = [*overrides, f"output_dir={settings.output_dir}"]
        if dry_run:
            show_plan(settings, run_config_of(settings, overrides))
        elif not detach:
            _finish(settings, overrides, quiet=False)
        else:
            submit(settings, run_config_of(settings, overrides))
    if dry_run or not detach:
        return
    where = shlex.quote(str(deployment))
    print(
        f"Submitted. The results will be in {settings.output_dir}\n"
        f"To follow the run: fedltf deploy logs {where}\nTo stop it: fedltf deploy stop {where}"
    )


def resume(folder: str | os.PathLike[str], *overrides: str, quiet: bool = False) -> RunResult:
    """Go on from a run's last finished round, as `fedltf resume` does. It raises as `run` does."""
    os.environ.update(NO_TELEMETRY)
    from server_app.records.run_folder import RunFolder
    from server_app.records.run_status import refuse_held_folder

    stored = RunFolder(Path(folder).expanduser().resolve())
    settings = resumed_settings(stored.read_settings(), overrides, stored.path)
    refuse_held_folder(stored.path)
    if (summary := stored.read_summary()) and summary.get("status") == "completed":
        if not quiet:
            print(f"{stored.path} is already complete.")
        return RunResult(summary, stored.path)
    return _finish(settings, overrides, quiet=quiet)


def _data_path_of(run: Path) -> Path | None:
    os.environ.update(NO_TELEMETRY)
    from server_app.records.run_folder import RunFolder

    return RunFolder(run).read_settings().data.path


def _saved_table(table: DataFrame) -> Path:
    """A run needs its table again, for a resume or a review, so it is kept in the cache."""
    from fedltf_core.data.public.locate import cache_folder
    from fedltf_core.storage.files import private_folder, write_text

    # Whole numbers stay whole beside a missing one, and a named index may hold the paths.
    text = table.convert_dtypes().to_csv(index=any(table.index.names))
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]
    write_text(file := private_folder(cache_folder() / "tables") / digest / "labels.csv", text)
    return file


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _finish(settings: Settings, overrides: Sequence[str], *, quiet: bool) -> RunResult:
    os.environ.update(NO_TELEMETRY)  # Flower reads these when it is imported.
    folder = settings.output_dir
    try:
        with Display(quiet=quiet) as display, listening(display.show):
            run_in(settings, overrides)
    except (KeyboardInterrupt, RunError) as stop:
        if holds_a_run(folder) and not isinstance(stop, DivergedError):
            remedy = stop.overrides if isinstance(stop, RunError) else ()
            arguments = shlex.join([str(folder), *remedy])
            stop.add_note(f"To go on: fedltf resume {arguments}")
        raise
    summary = read_summary(folder)
    assert summary is not None
    return RunResult(summary, folder)


@contextmanager
def _with_own_folder(
    overrides: Sequence[str], deployment: Path | None = None
) -> Iterator[Settings]:
    """Resolve the settings, and hold a default folder against runs started in the same second."""
    named = split_overrides(overrides).get("output_dir", "null") != "null"
    made: list[Path] | None = None
    while made is None:
        settings = resolve_settings(
            overrides, base_dir=Path.cwd(), deployed=bool(deployment), deployment=deployment
        )
        made = [] if named else _reserve(settings.output_dir)
    try:
        yield settings
    finally:
        for each in made:
            with suppress(OSError):
                each.rmdir()  # Goes only if the run was refused and left it empty.


def _reserve(folder: Path) -> list[Path] | None:
    """Make the folder, and return the folders made. None means that another run was first."""
    new_parent = [] if os.path.lexists(folder.parent) else [folder.parent]
    try:
        folder.mkdir(mode=0o700, parents=True)
    except OSError:
        # If it cannot be made at all, the run itself says so.
        return None if os.path.lexists(folder) else []
    return [folder, *new_parent]
