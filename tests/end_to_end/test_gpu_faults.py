"""Runs on a GPU that cannot be used, or that is too small."""

import re
import shlex

import pytest
import torch

import fedltf
from client_app.site.approvals import Approvals
from client_app.tasks import TASKS
from fedltf_core.events import decode_event, error_from, failure_event
from fedltf_core.hardware import Hardware
from fedltf_core.settings.gpu_memory import memory_overrides
from server_app.planning.reuse import finished_stage1
from server_app.records.run_folder import RunFolder
from server_app.transport import delivery
from tests.support.gpus import CUDA_FULL, MPS_FULL, NO_KERNEL, gpus
from tests.support.private_runs import PRIVATE, RecordedNodes
from tests.support.runs import EIGHT_PX, TINY, settings_for, stopped, summary_of

SMALL = (
    *TINY,
    EIGHT_PX,
    "model=lenet5",
    "data.train_images=80",
    "data.test_images=20",
    "partition.sites=2",
)
FEDAVG = (EIGHT_PX, "method=fedavg", "model=lenet5", "data.holdout=0")
FELL_BACK = "device=auto takes cpu, as cuda fails a small test (CUDA error: no kernel image"


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "_PATIENCE_SECONDS", 60)
    return RecordedNodes(tmp_path)


def room_for(monkeypatch, task, batch, error=CUDA_FULL, from_round=2):
    honest = TASKS[task]

    def limited(job):
        size = job.order.settings.phases[job.order.phase].batch_size
        if job.order.round >= from_round and min(size, len(job.train_set)) > batch:
            raise error
        return honest(job)

    monkeypatch.setitem(TASKS, task, limited)


def run_out(*_, **__):
    raise CUDA_FULL


def warnings_with(text, folder):
    return [each for each in summary_of(folder)["warnings"] if text in each]


def test_the_server_warns_once_of_its_fallback_also_on_a_resume(tmp_path, monkeypatch, capsys):
    folder = stopped(tmp_path / "run", monkeypatch, *SMALL, *FEDAVG[1:2], before=1)
    with gpus(cuda=NO_KERNEL):
        fedltf.resume(folder, "device=auto")
        new = fedltf.run(*SMALL, *FEDAVG[1:2], "device=auto", f"output_dir={tmp_path / 'new'}")
        assert FELL_BACK in "".join(capsys.readouterr())
        fedltf.load_model(folder, device="auto")
        assert FELL_BACK in capsys.readouterr().err
    assert len(warnings_with(FELL_BACK, folder)) == len(warnings_with(FELL_BACK, new.folder)) == 1


@pytest.mark.parametrize(("job", "is_told"), [(FEDAVG, True), (PRIVATE, False)])
def test_a_site_tells_of_its_fallback_unless_the_run_is_private(nodes, capsys, job, is_told):
    nodes.configs[10]["device"] = "auto"
    with gpus(cuda=NO_KERNEL):
        folder = nodes.train(*job)
    assert len(warnings_with(f"north: {FELL_BACK}", folder)) == is_told
    assert f"Warning: {FELL_BACK}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "from_round", "fact"), [(CUDA_FULL, 2, "32, then 16"), (MPS_FULL, 1, "16")]
)
def test_the_command_that_a_full_gpu_names_goes_on(tmp_path, monkeypatch, error, from_round, fact):
    room_for(monkeypatch, "byol", 16, error, from_round)
    folder = tmp_path / "run"
    with pytest.raises(fedltf.RunError, match="it ran out of GPU memory") as caught:
        fedltf.run(*SMALL, "probe.rounds=1", "finetune.rounds=0", f"output_dir={folder}")
    arguments = shlex.split(caught.value.__notes__[0].removeprefix("To go on: fedltf resume"))
    assert arguments == [str(folder), "pretrain.batch_size=16"]

    assert fedltf.resume(*arguments).summary["status"] == "completed"
    assert warnings_with("goes on with pretrain.batch_size=16, not 32.", folder)
    assert RunFolder(folder).read_settings().phases["pretrain"].batch_size == 16
    assert finished_stage1(folder).facts["pretrain.batch_size"] == fact


def test_a_resume_refuses_a_batch_that_is_over_or_out_of_range(tmp_path, monkeypatch):
    folder = stopped(tmp_path / "run", monkeypatch, *SMALL, before=5)
    config = (folder / "config.yaml").read_text()
    for override, cause in {
        "pretrain.batch_size=8": "pretrain is over",
        "finetune.batch_size=1": "greater than or equal to 2",
        f"finetune.batch_size={10**20}": "at most",
        "train.batch_size=8": "cannot change in a resumed run",
    }.items():
        with pytest.raises(fedltf.SettingsError, match=cause):
            fedltf.resume(folder, override)
    assert (folder / "config.yaml").read_text() == config


def test_sites_that_approved_a_secure_run_take_the_smaller_batch_unasked(nodes, monkeypatch):
    monkeypatch.setattr(delivery, "_ASK_AGAIN_SECONDS", 0)
    room_for(monkeypatch, "supervised", 8)
    nodes.configs[10] |= {"key": "north", "policy": '{"approve": "ask"}'}
    approvals, asked = Approvals(nodes.root / "north/records"), []

    def operator(site, group):
        for file, request in approvals.waiting().items():
            asked.append(request)
            approvals.answer(file, yes=True)

    nodes.before = operator
    with pytest.raises(fedltf.RunError, match=r"Resume with train\.batch_size=8\."):
        nodes.train(*FEDAVG, "privacy.secure_aggregation=true")
    assert asked
    asked.clear()

    assert summary_of(nodes.resume("train.batch_size=8"))["status"] == "completed"
    assert not asked


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (PRIVATE, "RunError: it could not do the task; the site's errors.log has the cause"),
        (
            PRIVATE[:-1],
            "it ran out of GPU memory. Stop other programs that use the GPU, or set device = "
            '"cpu" in its site.toml',
        ),
    ],
)
def test_a_site_whose_features_do_not_fit_tells_no_figures(nodes, monkeypatch, job, said):
    monkeypatch.setattr(Hardware, "forward", run_out)
    with pytest.raises(fedltf.RunError):
        nodes.train(*job)
    assert {reply.error.reason for _, reply in nodes.messages["north"] if reply.has_error()} == {
        said
    }
    assert "392.00 MiB" in next((nodes.root / "north").rglob("errors.log")).read_text()


def test_the_server_says_what_helps_if_not_one_test_image_fits(tmp_path, monkeypatch):
    honest, folder = Hardware.forward, tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(
            Hardware, "forward", lambda *x: honest(*x) if torch.is_grad_enabled() else run_out()
        )
        with pytest.raises(fedltf.RunError):
            fedltf.run(*SMALL, "method=fedavg", f"output_dir={folder}")
    assert summary_of(folder)["error"].startswith("The server ran out of GPU memory. Stop other")
    assert fedltf.resume(folder, "device=cpu").summary["status"] == "completed"


def test_the_batch_that_is_named_is_smaller_than_every_failed_sites_own():
    settings = settings_for("method=fedavg", "train.batch_size=512")
    assert [memory_overrides(settings, "train", images) for images in (100, 9000, 2)] == [
        ["train.batch_size=64"],
        ["train.batch_size=256"],
        [],
    ]


def test_of_several_full_sites_the_smallest_decides_also_under_secure_sums(tmp_path, monkeypatch):
    room_for(monkeypatch, "supervised", 2, from_round=1)
    uneven = "partition=quantity", "train.batch_size=512", "privacy.secure_aggregation=true"
    with pytest.raises(fedltf.RunError) as caught:
        fedltf.run(*TINY, *FEDAVG[:3], *uneven, f"output_dir={tmp_path / 'run'}")
    named = {int(size) for size in re.findall(r"batch_size=(\d+)", str(caught.value))}
    assert len(named) > 1
    assert caught.value.__notes__[0].endswith(f" train.batch_size={min(named)}")
    logged = decode_event(failure_event(caught.value).encoded())
    assert error_from(logged).overrides == caught.value.overrides


@pytest.mark.parametrize(("lanes", "named"), [(4, "execution.lanes=2"), (1, "train.batch_size=4")])
def test_several_lanes_are_lowered_before_the_batch(monkeypatch, lanes, named):
    settings = settings_for("method=fedavg", "train.batch_size=8")
    written = settings.as_written() | {"execution": {"lanes": lanes}}
    monkeypatch.setattr(type(settings), "as_written", lambda _: written)
    assert memory_overrides(settings, "train", 100) == [named]
