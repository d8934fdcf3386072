"""Sites that misbehave, and sites that are very small."""

import math
import shutil

import numpy as np
import pytest
import torch

import fedltf
from client_app.error_replies import describe_without_paths
from client_app.site.folder import SiteStore
from client_app.tasks import TASKS
from fedltf_core.data import shares
from fedltf_core.hardware import Hardware
from fedltf_core.training.loop import shuffled_batches
from fedltf_core.wire.protocol import PrepareOptions
from tests.support.runs import (
    EIGHT_PX,
    FULL_SIZE,
    TINY,
    metrics_of,
    same_weights,
    summary_of,
    weights_of,
)

pytestmark = pytest.mark.slow


def tamper(monkeypatch, task, change, sites=("site-02",)):
    honest = TASKS[task]

    def tampered(job):
        report = honest(job)
        if job.order.site in sites:
            change(report)
        return report

    monkeypatch.setitem(TASKS, task, tampered)


def with_floats(change):
    def apply(report):
        weights = report.models["network"]
        weights["float32"] = change(weights["float32"])

    return apply


def crash(report):
    raise MemoryError("out of memory")


TOLERANT = ("method=fedavg", "model=lenet5", "federation.min_sites=3")


@pytest.fixture(scope="module")
def without_the_site(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        tamper(patch, "supervised", crash)
        return fedltf.run(*TINY, *TOLERANT, f"output_dir={tmp_path_factory.mktemp('crashed')}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (with_floats(lambda flat: np.append(flat[:-1], np.float32("nan"))), "non-finite"),
        (with_floats(lambda flat: np.append(flat[:-1], np.float32("inf"))), "non-finite"),
        (with_floats(lambda flat: flat[:1]), "shape (1,)"),
        (with_floats(lambda flat: flat.astype(np.float64)), "is float64"),
        (lambda report: report.models.clear(), "holds []"),
        (lambda report: report.statistics.update(loss=np.asarray(np.nan)), "loss has non-finite"),
        (lambda report: report.statistics.update(loss=np.zeros(60)), "shape (60,)"),
        (lambda report: setattr(report, "images", 10**9), "counts 1000000000 images"),
        (lambda report: setattr(report, "images", "many"), "cannot be read"),
    ],
)
def test_a_bad_reply_is_left_out_as_if_its_site_had_crashed(
    train, without_the_site, monkeypatch, change, cause
):
    tamper(monkeypatch, "supervised", change)

    result = train(*TOLERANT)

    assert same_weights(weights_of(result.folder), weights_of(without_the_site.folder))
    assert metrics_of(result.folder)[0]["sites"] == ["site-00", "site-01", "site-03"]
    assert "site-02" in result.summary["warnings"][0]
    assert cause in result.summary["warnings"][0]


def test_by_default_one_failed_site_stops_the_run(train, monkeypatch):
    tamper(monkeypatch, "supervised", crash)
    with pytest.raises(fedltf.RunError, match=r"Only 3 of the 4 sites .* site-02: MemoryError"):
        train("method=fedavg")


def test_when_every_site_fails_the_run_fails_with_the_cause_and_keeps_its_stages(
    tmp_path, monkeypatch
):
    tamper(monkeypatch, "finetune", crash, sites=[f"site-0{index}" for index in range(4)])

    with pytest.raises(
        fedltf.RunError, match=r"finetune round 1/2.*site-03: MemoryError: out of memory"
    ):
        fedltf.run(*TINY, EIGHT_PX, f"output_dir={tmp_path}")

    assert summary_of(tmp_path)["status"] == "failed"
    assert "out of memory" in summary_of(tmp_path)["error"]
    assert "Traceback" in (tmp_path / "sites/site-00/errors.log").read_text()
    assert not (tmp_path / "model.safetensors").exists()
    assert len(fedltf.load_model(tmp_path / "checkpoints/probe.safetensors").classes) == 10


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(2, "No such file", "smith.png"),
        ValueError("cannot identify '/data/jane smith.png'"),
        ValueError("cannot open /data/O'Brien jane smith.png"),
        ValueError(r"bad file C:\scans\smith.png here"),
    ],
)
def test_an_error_leaves_the_site_without_file_names(error):
    assert "smith" not in describe_without_paths(error)
    assert describe_without_paths(error).startswith(type(error).__name__)


@pytest.mark.parametrize("method", ["fedltf", "fedavg"])
def test_sites_of_one_three_and_one_more_than_a_batch_give_no_nan(train, monkeypatch, method):
    monkeypatch.setattr(shares, "partition", lambda *_: np.split(np.arange(13), [1, 4]))
    phases = ["train"] if method == "fedavg" else ["pretrain", "probe", "finetune"]

    result = train(EIGHT_PX, f"method={method}", *(f"{phase}.batch_size=8" for phase in phases))

    assert [site["images"] for site in result.summary["sites"]] == [1, 3, 9]
    assert all(len(r["sites"]) == 3 and math.isfinite(r["loss"]) for r in metrics_of(result.folder))
    assert all(tensor.isfinite().all() for tensor in weights_of(result.folder).values())


@pytest.mark.parametrize(("images", "sizes"), [(1, [2]), (3, [3]), (9, [8]), (10, [8, 2])])
def test_no_batch_has_one_image(images, sizes):
    assert [len(rows) for rows in shuffled_batches(images, 8, torch.Generator())] == sizes


def after_every(monkeypatch, tasks, action):
    for name in tasks:

        def then(job, honest=TASKS[name]):
            report = honest(job)
            action(job.folder.root)
            return report

        monkeypatch.setitem(TASKS, name, then)


def test_damaged_caches_are_rebuilt_to_the_same_result(finished, train, monkeypatch):
    def damage(root):
        for file in (root / "cache").iterdir():
            file.unlink()
            file.write_bytes(b"damaged")

    after_every(monkeypatch, ["byol", "probe", "finetune"], damage)
    assert same_weights(weights_of(train(FULL_SIZE).folder), weights_of(finished.folder))


def test_a_site_that_lost_its_target_says_so_and_starts_afresh(train, monkeypatch):
    reset = train(EIGHT_PX, "pretrain.reset_target=true")
    after_every(monkeypatch, ["byol"], lambda root: shutil.rmtree(root / "state"))

    result = train(EIGHT_PX)

    said = "site-00, site-01, site-02, site-03: its state of round 1 is gone"
    assert said in result.summary["warnings"][0]
    assert same_weights(weights_of(result.folder), weights_of(reset.folder))


def test_a_round_that_did_not_count_leaves_no_trace_in_the_sites_state(train, monkeypatch):
    honest, asked_for = TASKS["byol"], []

    def lost_in_round_two(job):
        report = honest(job)
        if job.order.site == "site-02":
            asked_for.append(job.order.last_state and job.order.last_state[1])
            if job.order.round == 2:
                crash(report)
        return report

    monkeypatch.setitem(TASKS, "byol", lost_in_round_two)
    warnings = train(FULL_SIZE, "pretrain.rounds=4", "federation.min_sites=3").summary["warnings"]

    assert asked_for == [None, 1, 1, 3]
    assert len(warnings) == 1


def test_frozen_outputs_are_computed_once_per_site(train, monkeypatch):
    honest, sizes = Hardware.outputs, []

    def counted(self, module, images):
        sizes.append(images.shape[0])
        return honest(self, module, images)

    monkeypatch.setattr(Hardware, "outputs", counted)
    train(EIGHT_PX, "probe.rounds=3", "finetune.rounds=3")

    # At four sites: features, teacher logits, the student's agreement, and suspects.
    assert sizes.count(60) == 4 * 4
    assert sizes.count(100) == 1 + 3  # The test set: once while frozen, then every round.


def test_a_frozen_model_must_match_its_digest(tmp_path):
    with pytest.raises(ValueError, match="digest"):
        SiteStore(tmp_path).keep_frozen("0" * 32, {"float32": np.zeros(2, np.float32)})


def test_sites_that_lack_the_servers_gpu_say_so(train, monkeypatch):
    honest = TASKS["prepare"]

    def under_a_server_with_a_gpu(job):
        assert job.order.options == PrepareOptions(server_device="cpu")
        job.order.options = PrepareOptions(server_device="cuda")
        return honest(job)

    monkeypatch.setitem(TASKS, "prepare", under_a_server_with_a_gpu)
    warning = train(EIGHT_PX, "method=fedavg").summary["warnings"][0]

    assert "site-03: training runs on cpu" in warning


def test_a_model_that_cannot_be_saved_fails_the_run_and_keeps_the_last_phase(tmp_path, monkeypatch):
    blocked = tmp_path / "model.safetensors"
    after_every(monkeypatch, ["supervised"], lambda _: blocked.mkdir(exist_ok=True))

    with pytest.raises(fedltf.RunError, match="Check the space and the permissions"):
        fedltf.run(*TINY, "method=fedavg", f"output_dir={tmp_path}")

    assert summary_of(tmp_path)["status"] == "failed"
    assert (tmp_path / "checkpoints/train.safetensors").is_file()
