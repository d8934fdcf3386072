import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from fedltf import api
from fedltf.cli import app
from fedltf_core.settings.catalogue import GROUPS, choices
from tests.support.runs import BIN, TINY, command, summary_of


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, list(arguments))


def test_help_loads_nothing_heavy(tmp_path):
    result = command(sys.executable, "-X", "importtime", "-m", "fedltf", "--help", cwd=tmp_path)

    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "predict" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "flwr", "hydra", "numpy", "pydantic"}


def test_help_shows_brackets_as_they_are(cli):
    assert "RUN  [required]" in cli("review", "--help").stdout


def test_list_describes_every_choice(cli):
    lines = [line.split(maxsplit=1) for line in cli("list").stdout.splitlines()]
    for group in GROUPS:
        assert all([f"{group}={name}", text] in lines for name, text in choices(group).items())


def test_a_dry_run_shows_the_plan_and_writes_nothing(cli, tmp_path):
    result = cli("run", "--dry-run", "noise.rate=0.25")

    assert result.exit_code == 0
    assert "rate: 0.25" in result.stdout
    assert "25.0%" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_dry_run_downloads_nothing(cli):
    result = cli("run", "preset=paper", "--dry-run")
    assert result.exit_code == 0
    assert "would download cifar10" in result.stdout


def test_a_run_shows_the_plan_plain_progress_and_where_the_files_are(cli, tmp_path):
    result = cli("run", *TINY)

    (folder,) = (tmp_path / "runs").iterdir()
    expected = ["Wrong labels", "pretrain round 1/2", " left", "Best round", str(folder / "model")]
    positions = [result.stdout.index(text) for text in expected]
    assert positions == sorted(positions)
    assert f"Test accuracy {summary_of(folder)['test_accuracy']:.2f}%" in result.stdout
    assert "\x1b" not in result.output
    assert folder.name.endswith("-fedltf")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("nois=none", "Did you mean noise?"),
        ("partition.sites=601", "600 or fewer"),
        ("partition=dirichlet partition.alpha=0.001 partition.sites=100", "Raise partition.alpha"),
        ("device=cuda", "is not there"),
        ("runtime=ray device=cuda", "is not there"),
        ("data=mnist data.path=nowhere", "train-images-idx3-ubyte.gz"),
        (f"data=mnist data.path={'x' * 300}", "too long"),
        ("data.train_images=7000", "more than the 6000"),
        (f"output_dir={os.devnull}/run", "cannot be written"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_no_folder(cli, tmp_path, overrides, message):
    result = cli("run", *overrides.split())

    assert (result.exit_code, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_runs_that_start_in_the_same_second_get_their_own_folders(cli, tmp_path, monkeypatch):
    honest, rivals = api.resolve_settings, []

    def overtaken_once(*arguments, **keywords):
        settings = honest(*arguments, **keywords)
        if not rivals:
            rivals.append(settings.output_dir)
            settings.output_dir.mkdir(parents=True)
        return settings

    monkeypatch.setattr(api, "resolve_settings", overtaken_once)

    assert cli("run", *TINY, "method=fedavg").exit_code == 0
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert not list(rivals[0].iterdir())


def test_a_folder_that_holds_a_run_is_refused_and_untouched(cli, finished):
    def contents():
        return {file: file.read_bytes() for file in finished.folder.rglob("*") if file.is_file()}

    before = contents()
    result = cli("run", *TINY, f"output_dir={finished.folder}")

    assert result.exit_code == 2
    assert "already holds a run" in result.stderr
    assert contents() == before


def test_a_run_that_diverges_everywhere_exits_1_with_the_cause(cli):
    result = cli("run", *TINY, "method=fedavg", "train.lr=1e30")
    assert result.exit_code == 1
    assert "Every site failed" in result.stderr
    assert "non-finite" in result.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    arguments = [BIN / "fedltf", "run", *TINY, "output_dir=[red]run"]
    screen = b""
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env=environment, cwd=tmp_path):
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)

    assert all(text in screen.decode() for text in ("━", " left", "[red]run/model.safetensors"))
