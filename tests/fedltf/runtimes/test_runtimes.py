"""Real Flower processes. With one thread everywhere, all runtimes agree bit for bit."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

import fedltf
from fedltf.processes import free_port, stop_processes_of
from fedltf.runtimes.ray import Workers, cluster_workers, local_workers
from fedltf.runtimes.submission import BUNDLED
from tests.support.runs import (
    BIN,
    EIGHT_PX,
    ROOT,
    TINY,
    command,
    same_weights,
    settings_for,
    summary_of,
    weights_of,
)

pytestmark = pytest.mark.slow

JOB = (*TINY, EIGHT_PX, "federation.fraction=0.75", "partition=dirichlet")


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
    with (edited / "client_app/tasks/fedltf.py").open("a") as file:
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


def test_ray_stays_on_loopback_and_survives_an_interrupt_and_a_dead_worker(tmp_path):
    job = (*JOB, "method=fedavg", "train.rounds=40", "model=lenet5")

    def until_a_round(*arguments, then):
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(
            [BIN / "fedltf", *arguments], cwd=tmp_path, env=environment, **pipes
        ) as run:
            try:
                next(line for line in run.stdout if line.startswith("train round"))
                family = psutil.Process(run.pid).children(recursive=True)
                then(run, family)
                errors = run.communicate(timeout=120)[1]
            finally:
                run.terminate()
        assert [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
        assert "To go on: fedltf resume" in errors
        return run.returncode, summary_of(tmp_path / "run")["status"], errors

    def interrupt(run, family):
        pids = {process.pid for process in family}
        listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
        run.send_signal(signal.SIGINT)
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}

    def kill_the_worker(run, family):
        for process in family:
            with suppress(psutil.NoSuchProcess):  # Some of them are short-lived.
                if "ray::ClientApp" in " ".join(process.cmdline()):
                    return process.kill()
        pytest.fail("No Ray worker was found.")

    assert until_a_round("run", *job, "runtime=ray", "output_dir=run", then=interrupt)[:2] == (
        130,
        "interrupted",
    )
    assert not list(tmp_path.glob("run/.spool*"))
    code, status, errors = until_a_round("resume", "run", then=kill_the_worker)
    assert (code, status) == (1, "failed")
    assert "its Ray worker died" in errors

    resumed = fedltf.resume(tmp_path / "run", "runtime=inprocess").folder
    straight = fedltf.run(*job, f"output_dir={tmp_path / 'straight'}").folder
    assert same_weights(weights_of(resumed), weights_of(straight))


def test_workers_are_capped_by_the_machine_the_sites_and_the_user():
    def on_ray(*overrides):
        return settings_for("runtime=ray", *overrides)

    machines = [{"CPU": 7.0, "GPU": 1.0}, {"CPU": 32.0}]
    assert cluster_workers(on_ray(), machines) == Workers(10, 1, 0)
    assert cluster_workers(on_ray("ray.cpus=8"), machines) == Workers(4, 8, 0)
    assert cluster_workers(on_ray("ray.gpus=0.5"), machines) == Workers(2, 1, 0.5)
    assert cluster_workers(on_ray("ray.workers=3"), machines).count == 3
    assert local_workers(on_ray("ray.workers=30", "ray.cpus=2"), False) == Workers(10, 2, 0)
    with pytest.raises(fedltf.SettingsError, match="Ask for less"):
        cluster_workers(on_ray("ray.cpus=64"), machines)
