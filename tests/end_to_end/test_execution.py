"""Kept buffers, graphs and lanes change no result. Graphs are imitated, as there is no GPU."""

import pytest

import fedltf
from client_app.job import KeptBuffers
from fedltf.compare.grid import content_of
from fedltf_core.training import lanes
from tests.support.graphs import graphs_on_the_cpu
from tests.support.runs import (
    EIGHT_PX,
    TINY,
    metrics_of,
    same_weights,
    settings_for,
    stopped,
    weights_of,
)

SMALL = (EIGHT_PX, "data.train_images=150", "data.test_images=20", "partition.sites=3")
STAGE_1 = ("method=fedltf_stage2", "probe.rounds=0")
FEDAVG = (*SMALL, "method=fedavg", "train.batch_size=16")


def losses_of(run):
    return [line.get("loss") for line in metrics_of(run.folder)]


@pytest.mark.parametrize(
    ("overrides", "phases"),
    [
        (("partition=quantity", "probe.batch_size=16", "probe.local_epochs=1"), 3),
        ((*STAGE_1, "ssl=moco_v2"), 1),
        ((*STAGE_1, "ssl=fedema", "pretrain.rounds=3", "federation.fraction=0.67"), 1),
        (("method=fedltf_plus", "noise=per_site", "finetune.dropout=0.3"), 1),
        (("method=fedavg", "train.batch_size=16", "privacy.secure_aggregation=true"), 1),
    ],
    ids=["fedltf", "moco", "fedema", "fedltf_plus", "secure-fedavg"],
)
def test_graphs_in_lanes_train_as_a_new_plain_step_for_each_site_does(
    train, monkeypatch, overrides, phases
):
    overrides = (*SMALL, *overrides)
    with monkeypatch.context() as patch:
        honest = KeptBuffers.serve
        patch.setattr(KeptBuffers, "serve", lambda kept, order: kept.free() or honest(kept, order))
        plain = train(*overrides)
    graphs, turns = graphs_on_the_cpu(monkeypatch), []
    monkeypatch.setattr(lanes, "await_steps", lambda: turns.append(lanes.lane_number()))

    fast = train(*overrides, "execution.graphs=auto", "execution.lanes=2")

    assert same_weights(weights_of(fast.folder), weights_of(plain.folder))
    assert losses_of(fast) == losses_of(plain)
    assert not [each for each in fast.summary["warnings"] if "without a CUDA graph" in each]
    assert set(turns) == {1, 2}
    assert phases <= graphs.recorded <= 2 * phases
    assert graphs.replayed > 3 * graphs.recorded  # The check takes three.


def test_a_resume_may_turn_them_on_and_a_cpu_says_that_they_gain_nothing(
    train, tmp_path, monkeypatch
):
    folder = stopped(tmp_path / "stopped", monkeypatch, *TINY, *FEDAVG, before=2)

    summary, _ = fedltf.resume(folder, "execution.graphs=true", "execution.lanes=4")

    assert same_weights(weights_of(folder), weights_of(train(*FEDAVG).folder))
    assert sum("gains nothing without a CUDA GPU" in each for each in summary["warnings"]) == 2


def test_the_run_warns_when_a_site_falls_back(train, monkeypatch):
    graphs = graphs_on_the_cpu(monkeypatch)
    monkeypatch.setattr(graphs, "record", lambda step: step().zero_)

    warnings = train(*FEDAVG, "execution.graphs=auto").summary["warnings"]

    assert [each for each in warnings if "its step" in each] == [
        "site-00: its step runs without a CUDA graph, as its replays differ from plain steps."
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("execution.lanes=2 runtime=ray", "needs a simulation with runtime=inprocess"),
        ("execution.graphs=auto method=coteaching", "needs a phase whose step can be replayed"),
        ("execution.graphs=always", "execution.graphs=always is not allowed. The choices are auto"),
        ("execution.lanes=0", "execution.lanes=0 is not allowed"),
    ],
)
def test_values_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(fedltf.SettingsError, match=message):
        settings_for(*overrides.split())


def test_they_are_off_by_default_and_make_no_other_run_of_a_sweep():
    usual, fast = settings_for(), settings_for("execution.graphs=true", "execution.lanes=4")
    assert (usual.execution.graphs, usual.execution.lanes) == (False, 1)
    assert content_of(usual) == content_of(fast)
