"""Real Flower processes. With one thread everywhere, all runtimes agree bit for bit."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest
from support import BIN, ROOT, TINY, command, same_weights, summary_of, weights_of

from fedltf.runtimes.staging import BUNDLED
from fedltf.runtimes.superlink import free_port, stop_processes_of

pytestmark = pytest.mark.slow

JOB = (*TINY, "federation.fraction=0.75", "partition=dirichlet")


@pytest.fixture(scope="module")
def in_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("in-process")
    result = command(BIN / "fedltf", "run", *JOB, "output_dir=.", cwd=folder, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture
def flwr_run(tmp_path):
    """Plain `flwr run`, offline, with a daemon of its own that starts in the first `cwd`."""
    home = tmp_path / "flwr-home"
    environment = {
        "FLWR_HOME": str(home),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        "HOME": str(tmp_path / "home"),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "UV_OFFLINE": "1",
    }

    def submit(app, *overrides, cwd):
        config = ("--run-config", f'overrides="{" ".join(overrides)}"')
        one_thread = ("--federation-config", "client-resources-num-cpus=1 init-args-num-cpus=2")
        result = command(
            BIN / "flwr", "run", app, "--stream", *config, *one_thread, cwd=cwd, **environment
        )
        return result.stdout + result.stderr

    yield submit
    stop_processes_of(home)


def checkout(folder):
    for package in ("fedltf", *BUNDLED):
        shutil.copytree(ROOT / package, folder / package)
    for file in ("pyproject.toml", ".gitignore", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, folder)
    return folder


def marked_processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


def test_flwr_run_agrees_with_the_in_process_run_and_catches_stale_code(
    in_process, flwr_run, tmp_path
):
    first = checkout(tmp_path / "first")
    log = flwr_run(".", *JOB, cwd=first)

    assert "Test accuracy" in log, log
    (folder,) = (first / "runs").iterdir()
    assert str(folder) in log
    assert same_weights(weights_of(folder), weights_of(in_process))

    edited = checkout(tmp_path / "edited")
    with (edited / "client_app/tasks/probe.py").open("a") as file:
        file.write("# An edit that the daemon's folder lacks.\n")
    log = flwr_run(".", *JOB, cwd=edited)

    assert "The run failed: The sites run other code" in log, log
    assert list((first / "runs").iterdir()) == [folder]
    (failed,) = (tmp_path / "home/fedltf/runs").iterdir()
    assert summary_of(failed)["status"] == "failed"


def test_flwr_run_refuses_to_write_into_the_daemons_directory(flwr_run, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    log = flwr_run(checkout(tmp_path / "app"), *JOB, "output_dir=out", cwd=tmp_path / "elsewhere")

    assert "Give an absolute path" in log, log
    assert not list((tmp_path / "elsewhere").iterdir())


def test_ray_agrees_with_the_in_process_run_and_leaves_no_process(in_process, tmp_path):
    (tmp_path / "client_app.py").write_text(
        "raise SystemExit('imported from the working directory')"
    )
    name = 'my "run" é'

    result = command(
        *(BIN / "fedltf", "run", *JOB, "runtime=ray", f"output_dir={name}"),
        cwd=tmp_path,
        OMP_NUM_THREADS="2",
        TEST_MARK=str(tmp_path),
    )

    assert result.returncode == 0, result.stderr
    assert "finetune round 2/2" in result.stdout
    assert same_weights(weights_of(tmp_path / name), weights_of(in_process))
    assert marked_processes(str(tmp_path)) == []


def test_a_failure_on_ray_exits_1_with_the_cause(tmp_path):
    diverging = ("method=fedavg", "train.lr=1e30", "runtime=ray", "output_dir=.")
    result = command(BIN / "fedltf", "run", *TINY, *diverging, cwd=tmp_path)

    assert result.returncode == 1
    assert "non-finite" in result.stderr
    assert summary_of(tmp_path)["status"] == "failed"


def test_ray_listens_on_loopback_only_and_an_interrupt_stops_it_all(tmp_path):
    arguments = [
        BIN / "fedltf",
        "run",
        *TINY,
        "runtime=ray",
        "pretrain.rounds=9999",
        "output_dir=.",
    ]
    environment = {**os.environ, "TEST_MARK": str(tmp_path)}
    with subprocess.Popen(
        arguments, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            next(line for line in run.stdout if "pretrain round" in line)
            family = psutil.Process(run.pid).children(recursive=True)
            pids = {process.pid for process in family}
            listening = {
                c.laddr.ip
                for c in psutil.net_connections()
                if c.pid in pids and c.status == "LISTEN"
            }
        finally:
            run.send_signal(signal.SIGINT)
            run.communicate(timeout=60)

    assert run.returncode == 130
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert summary_of(tmp_path)["status"] == "interrupted"
    assert not list(tmp_path.glob(".spool*"))
    assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
