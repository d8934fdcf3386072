import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from client_app.tasks import TASKS
from fedltf_core.data import shares
from server_app.aggregators import WeightedMean
from tests.support.runs import metrics_of, weights_of


def mean_of(replies):
    mean = WeightedMean()
    for array, weight in replies:
        mean.add({"w": array}, weight)
    return mean.result()["w"]


def test_sites_count_by_their_images():
    assert mean_of([(np.float32([1, 2]), 1), (np.float32([5, 6]), 3)]).tolist() == [4, 5]


finite = arrays(np.float32, 5, elements=st.floats(width=32, allow_nan=False, allow_infinity=False))


@given(st.lists(st.tuples(finite, st.integers(1, 10**6)), min_size=1, max_size=8))
def test_the_stream_gives_the_weighted_mean_and_never_overflows(replies):
    values, weights = (np.array(column) for column in zip(*replies, strict=True))

    result = mean_of(replies)

    expected = np.average(values.astype(np.float64), axis=0, weights=weights)
    assert result.dtype == np.float32
    assert result == pytest.approx(
        expected, rel=1e-6, abs=1e-12 * float(np.abs(values).max()) + 1e-44
    )


@given(finite, st.integers(2, 100))
def test_equal_replies_come_back_unchanged(array, sites):
    assert np.array_equal(mean_of([(array, 7)] * sites), array)
    counter = mean_of([(np.int64([10]), 7)] * sites)
    assert (counter.dtype, counter.tolist()) == (np.int64, [10])


def test_a_reply_is_not_kept():
    mean, reply = WeightedMean(), np.ones(3, np.float32)
    alive = weakref.ref(reply)
    mean.add({"w": reply}, 1)
    del reply
    assert alive() is None


def test_a_run_weights_each_site_by_its_images(train, monkeypatch):
    def constant(job):
        value = {1: 1.0, 3: 5.0}[len(job.data)]
        report = job.result({}, loss=value)
        report.models = {
            "network": {k: np.full_like(v, value) for k, v in job.models.weights["network"].items()}
        }
        return report

    monkeypatch.setattr(shares, "partition", lambda *_: np.split(np.arange(4), [1]))
    monkeypatch.setitem(TASKS, "supervised", constant)
    folder = train("method=fedavg").folder

    assert weights_of(folder)["head.bias"].tolist() == [4] * 10
    assert metrics_of(folder)[0]["loss"] == 4
