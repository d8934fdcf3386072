"""A stopped run goes on to the weights of one that never stopped."""

import errno
import os
import shlex
import shutil
import signal
import subprocess

import pytest

import fedltf
from client_app.tasks import TASKS
from server_app.records.recorder import resumed_summary
from server_app.records.summary import Summary
from tests.support.runs import (
    BIN,
    ROOT,
    TINY,
    metrics_of,
    same_weights,
    stopped,
    summary_of,
    weights_of,
)
from tests.support.user_data import QUICK, cli, make_sites, pictures, refusal, save

# Everything that has a memory: BYOL's targets, the aggregator, the probe's scale, the teacher.
JOB = (
    *(*QUICK, "model=lenet5", "data.train_images=80", "data.test_images=50"),
    *("aggregator=adam", "federation.fraction=0.75", "pretrain.rounds=4", "probe.standardise=true"),
)
CHECKPOINTS = 4 + 1 + 1 + 2 + 2 + 1


def story(folder):
    summary = summary_of(folder)
    phases = [
        {k: v for k, v in p.items() if k not in ("seconds", "bytes_down")}
        for p in summary["phases"]
    ]
    rounds = [{**line, "seconds": 0} for line in metrics_of(folder)]
    return rounds, phases, summary["sites"], summary["test_accuracy"], summary["status"]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return fedltf.run(*JOB, f"output_dir={tmp_path_factory.mktemp('straight')}").folder


def assert_same_run(folder, straight):
    assert same_weights(weights_of(folder), weights_of(straight))
    assert story(folder) == story(straight)
    assert not list(folder.rglob("round-*"))


@pytest.mark.parametrize("before", range(CHECKPOINTS + 1))
@pytest.mark.slow
def test_a_run_goes_on_from_any_round(straight, tmp_path, monkeypatch, before):
    folder = stopped(tmp_path / "run", monkeypatch, *JOB, before=before)
    assert summary_of(folder)["status"] == "interrupted"
    assert len(list(folder.glob("checkpoints/round-*"))) == min(before, 3)

    summary, moved = fedltf.resume(folder.rename(tmp_path / "moved"))

    assert_same_run(moved, straight)
    assert "it was interrupted" in summary["resumes"][0]
    assert summary["warnings"] == summary_of(straight)["warnings"]


@pytest.mark.parametrize("damaged", [1, 2, 3])
def test_damaged_checkpoints_fall_back_to_the_one_before(straight, tmp_path, monkeypatch, damaged):
    folder = stopped(tmp_path, monkeypatch, *JOB, before=5)
    files = sorted(folder.glob("checkpoints/round-*"), reverse=True)[:damaged]
    for cut, file in enumerate(files):
        content = file.read_bytes()
        file.write_bytes(content[:999] if cut else content[:-1] + bytes([content[-1] ^ 1]))
    (folder / "summary.json").write_text("{")

    warnings = fedltf.resume(folder).summary["warnings"]

    assert_same_run(folder, straight)
    assert all(file.name in warnings[0] for file in files)


def test_a_full_disk_loses_nothing_that_was_written(straight, tmp_path, monkeypatch):
    honest, full = TASKS["finetune"], []

    def fills_the_disk(job):
        full.append(job.order.round == 2)
        return honest(job)

    def sync_or_fail(descriptor):
        if any(full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setitem(TASKS, "finetune", fills_the_disk)
        patch.setattr(os, "fsync", sync_or_fail)
        result = cli("run", *JOB, f"output_dir={tmp_path}")

    assert result.exit_code == 1
    assert "No space left" in result.stderr
    assert not list(tmp_path.rglob("*.partial"))
    assert "after finetune round 1" in fedltf.resume(tmp_path).summary["resumes"][0]
    assert_same_run(tmp_path, straight)


def test_changed_data_is_refused_by_name_until_it_is_put_back(tmp_path, monkeypatch):
    root = make_sites(tmp_path / "images")
    job = (*QUICK, "method=fedavg", "data=sites", f"data.path={root}")
    folder = stopped(tmp_path / "run", monkeypatch, *job, before=2)
    shutil.copytree(root, tmp_path / "backup")
    save(root / "north/bag/scan1.png", pictures("bag")[99])
    (root / "south/bag/scan15.png").rename(root / "south/boot/moved.png")

    message = refusal("resume", folder)

    assert (
        "changed: north/bag/scan1.png; removed: south/bag/scan15.png; added: south/boot/moved.png"
        in message
    )
    shutil.rmtree(root)
    (tmp_path / "backup").rename(root)
    expected = weights_of(fedltf.run(*job, f"output_dir={tmp_path / 'straight'}").folder)
    assert same_weights(weights_of(fedltf.resume(folder).folder), expected)


def test_only_some_settings_may_change_and_a_complete_run_is_left_alone(straight, tmp_path):
    before = summary_of(straight)
    assert "cannot change in a resumed run" in refusal("resume", straight, "probe.lr=1")
    assert "Name the folder of a run" in refusal("resume", tmp_path)
    assert "already complete" in cli("resume", straight).stdout
    assert summary_of(straight) == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_leaves_a_run_that_the_printed_command_finishes(straight, tmp_path, how):
    folder = tmp_path / "my 'run'"
    arguments = [BIN / "fedltf", "run", *JOB, f"output_dir={folder}"]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stdout if "pretrain round" in line)
        run.send_signal(signal.SIGSTOP)
        try:
            for second in (("resume", folder), ("run", *TINY, f"output_dir={folder}")):
                assert f"in use by process {run.pid}" in refusal(*second)
        finally:
            run.send_signal(how)
            run.send_signal(signal.SIGCONT)
        _, errors = run.communicate(timeout=60)

    if how != signal.SIGKILL:
        assert (run.returncode, summary_of(folder)["status"]) == (130, "interrupted")
        said, _, command = errors.partition("To go on: ")
        assert (said, shlex.split(command)) == ("Interrupted.\n", ["fedltf", "resume", str(folder)])
    assert cli("resume", folder).exit_code == 0
    assert_same_run(folder, straight)


@pytest.mark.parametrize("name", ["stopped-without-checkpoints", "stopped"])
def test_a_stored_run_folder_goes_on(tmp_path, name):
    folder = shutil.copytree(ROOT / "tests/stored/v1" / name, tmp_path / "run")

    summary = fedltf.resume(folder).summary

    assert ("after train round 1" if name == "stopped" else "from the start") in summary["resumes"][
        0
    ]
    assert [line["round"] for line in metrics_of(folder)] == [1, 2]


def test_a_warning_that_only_the_checkpoint_holds_survives_a_kill():
    fresh = Summary(method="fedavg", classes=["a", "b"], sites=[], hardware="cpu")
    saved = fresh.model_copy(update={"warnings": ["both", "only in the checkpoint"]})

    summary, _ = resumed_summary(fresh, saved, {"warnings": ["both", "said later"]}, [])

    assert summary.warnings == ["both", "only in the checkpoint", "said later"]
