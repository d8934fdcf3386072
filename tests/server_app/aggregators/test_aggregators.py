"""The aggregators beyond the mean. In the vectors, the last entry is a BatchNorm variance."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch import nn

import fedltf
from client_app.tasks import TASKS
from fedltf_core.settings.groups import AggregatorSettings
from fedltf_core.wire.weights import parameter_masks
from server_app import aggregators
from server_app.aggregators import AGGREGATORS, AggregationContext
from tests.support.runs import same_weights, weights_of

SMALL = ("model=lenet5", "partition.sites=5", "data.train_images=100", "data.test_images=50")


def combined(kind, replies, previous=None, memory=None, trains=True, **settings):
    size = len(replies[0])
    before = {"float32": np.float32(previous or [0] * size), "int64": np.int64([0])}
    mask = {"float32": np.arange(size) < size - 1}
    with tempfile.TemporaryDirectory() as scratch:
        context = AggregationContext(
            AggregatorSettings(type=kind, **settings),
            before,
            mask,
            trains,
            {} if memory is None else memory,
            Path(scratch),
        )
        aggregator = AGGREGATORS[kind](context)
        for reply in replies:
            aggregator.add({"float32": np.float32(reply), "int64": np.int64([10])}, 1)
        result = aggregator.result()
    assert (result["int64"].tolist(), result["float32"].dtype) == ([10], np.float32)
    return result["float32"].tolist()


def test_masks_tell_parameters_from_buffers():
    masks = parameter_masks(nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)))
    assert {name: mask.tolist() for name, mask in masks.items()} == {
        "float32": [True, True, False, False, True, True]
    }


def test_momentum_carries_parameters_on_and_leaves_a_variance_alone():
    options = {"memory": {}, "momentum": 0.5}
    assert combined("momentum", [[1, 1], [3, 3]], [10, 10], **options) == [2, 2]
    assert combined("momentum", [[2, 5]], [2, 2], trains=False, **options) == [2, 5]
    # The velocity is 0.5 * -8 - 1, which would make the variance -3.
    assert combined("momentum", [[1, 1]], [2, 2], **options) == [-3, 1]


def test_adam_follows_its_formula():
    options = {"memory": {}, "momentum": 0.9, "lr": 0.1}
    # m = 0.2 and v = 0.04; then m = 0.18 - 0.1 and v = 0.0396 + 0.01.
    assert combined("adam", [[2, 7]], **options) == pytest.approx([0.1 * 0.2 / 0.201, 7])
    expected = 0.1 * 0.08 / (0.0496**0.5 + 0.001)
    assert combined("adam", [[-1, 3]], **options) == pytest.approx([expected, 3])


def test_krum_takes_one_whole_reply_by_its_parameters():
    replies = [[0, 1], [1, 900], [2.5, 2], [9, 3], [99, 2]]
    assert combined("krum", replies, faulty=1) == [1, 900]
    assert combined("krum", replies, faulty=1, trains=False) == [2.5, 2]


@given(
    arrays(
        np.float32,
        st.tuples(st.integers(3, 11), st.integers(2, 9)),
        elements=st.floats(-9, 9, width=32),
    )
)
def test_slices_from_disk_give_the_plain_median_and_trimmed_mean(replies):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregators, "_VALUES_IN_MEMORY", 12)
        cut = max(1, len(replies) // 5)
        trimmed = np.sort(replies.astype(float), axis=0)[cut:-cut].mean(axis=0)
        assert combined("median", replies) == pytest.approx(np.median(replies, axis=0), abs=1e-5)
        assert combined("trimmed_mean", replies) == pytest.approx(trimmed, abs=1e-5)
        assert combined("krum", replies) in replies.tolist()


@pytest.mark.slow
def test_every_aggregator_trains_every_phase_its_own_way(train):
    job = (*SMALL, "model=small_cnn", "data.image_size=8")
    results = [weights_of(train(*job, f"aggregator={name}").folder) for name in AGGREGATORS]

    for position, weights in enumerate(results):
        assert all(tensor.isfinite().all() for tensor in weights.values())
        assert all((tensor >= 0).all() for name, tensor in weights.items() if "running_var" in name)
        assert not any(same_weights(weights, other) for other in results[:position])


def test_an_aggregator_can_be_kept_to_some_phases(train):
    plain, partly = (
        train(*SMALL, *extra).folder
        for extra in ((), ("aggregator=median", "aggregator.phases=finetune"))
    )
    probe = "checkpoints/probe.safetensors"
    assert same_weights(weights_of(plain, probe), weights_of(partly, probe))
    assert not same_weights(weights_of(plain), weights_of(partly))


@pytest.mark.parametrize("name", ["mean", "median", "trimmed_mean", "krum"])
def test_a_wild_site_moves_only_the_mean(train, monkeypatch, name):
    honest = TASKS["supervised"]

    def wild(job):
        report = honest(job)
        report.models["network"]["float32"] += 50 * (job.order.site == "site-00")
        return report

    monkeypatch.setitem(TASKS, "supervised", wild)
    weights = weights_of(
        train(*SMALL, "method=fedavg", "train.rounds=1", f"aggregator={name}").folder
    )
    assert (weights["head.weight"].abs().max() > 5) == (name == "mean")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("aggregator=krum", "needs 5 sites in every round"),
        ("aggregator=median federation.fraction=0.5", "may have only 2"),
        ("aggregator=trimmed_mean federation.min_sites=2", "may have only 2"),
        ("aggregator=adam aggregator.phases=train", "no phase of fedltf"),
        ("aggregator.lr=2", "needs aggregator=adam or aggregator=momentum"),
        ("federation.min_sites=5", "more than the 4 sites"),
    ],
)
def test_too_few_sites_are_refused_before_training(train, tmp_path, overrides, message):
    with pytest.raises(fedltf.SettingsError, match=message):
        train(*overrides.split())
    assert not list(tmp_path.iterdir())
