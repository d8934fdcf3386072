import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import settings_for

from fedltf_core.data.classes import CIFAR100_BLOCK_CONFUSIONS, CONFUSIONS
from fedltf_core.data.dataset import Dataset, Split
from fedltf_core.data.noise import LabelSpace, corrupt
from fedltf_core.data.shares import deal
from fedltf_core.settings.schema import NoiseSettings


def noisy(labels, kind, rate, classes=10, confusions=None, seed=0):
    space = LabelSpace(classes, confusions or {})
    return corrupt(labels, NoiseSettings(type=kind, rate=rate), space, np.random.default_rng(seed))


def shares(*overrides, classes=10):
    labels = np.arange(2000) % classes
    split = Split(np.zeros((2000, 1, 1, 1), np.uint8), labels, true_labels=labels)
    return deal(Dataset(tuple(map(str, range(classes))), split, split), settings_for(*overrides))


@example(count=100, percent=29, classes=2, seed=0)
@given(
    count=st.integers(0, 400),
    percent=st.integers(0, 100),
    classes=st.integers(2, 100),
    seed=st.integers(0, 99),
)
def test_symmetric_noise_makes_exactly_the_floor_wrong(count, percent, classes, seed):
    labels = np.arange(count) % classes

    given_labels = noisy(labels, "symmetric", percent / 100, classes, seed=seed)

    assert (given_labels != labels).sum() == count * percent // 100
    assert set(given_labels) <= set(range(classes))
    assert np.array_equal(labels, np.arange(count) % classes)


def test_symmetric_noise_favours_no_class():
    counts = np.bincount(noisy(np.full(18000, 3), "symmetric", 1.0))
    assert counts[3] == 0
    assert np.delete(counts, 3) == pytest.approx(2000, rel=0.1)


@pytest.mark.parametrize(
    ("data", "at_full_rate", "share"),
    [
        ("mnist", [0, 1, 7, 8, 4, 6, 5, 7, 8, 9], 0.4),
        ("fashion_mnist", [6, 1, 4, 3, 4, 7, 6, 7, 8, 9], 0.3),
        ("sample", [6, 1, 4, 3, 4, 7, 6, 7, 8, 9], 0.3),
        ("cifar10", [0, 1, 0, 5, 7, 3, 6, 7, 8, 1], 0.5),
    ],
)
def test_asymmetric_noise_follows_the_papers_map(data, at_full_rate, share):
    assert noisy(np.arange(10), "asymmetric", 1.0, 10, CONFUSIONS[data]).tolist() == at_full_rate
    labels = np.arange(20000) % 10
    realised = (noisy(labels, "asymmetric", 0.4, 10, CONFUSIONS[data]) != labels).mean()
    assert realised == pytest.approx(0.4 * share, abs=0.01)


def test_cifar100_cycles_within_superclasses_or_within_blocks():
    confusions = CONFUSIONS["cifar100"]
    assert sorted(confusions) == sorted(confusions.values()) == list(range(100))
    assert (confusions[4], confusions[95]) == (30, 4)
    assert (CIFAR100_BLOCK_CONFUSIONS[4], CIFAR100_BLOCK_CONFUSIONS[95]) == (0, 96)

    asymmetric = ("data=cifar100", "noise=asymmetric", "noise.rate=1")
    for blocks, wrong_label_of_4 in [("false", 30), ("true", 0)]:
        share = shares(*asymmetric, f"noise.blocks={blocks}", "partition.sites=1", classes=100)
        assert share["site-00"].given_labels[4] == wrong_label_of_4


def test_noise_leaves_the_partition_alone_and_is_exact_at_every_site():
    clean, corrupted = shares("noise=none"), shares("noise.rate=0.3")

    assert list(clean) == [f"site-0{index}" for index in range(10)]
    for name, share in clean.items():
        assert np.array_equal(share.rows, corrupted[name].rows)
        assert (share.noise_rate, corrupted[name].noise_rate) == (0, 0.3)


def test_every_method_meets_the_same_wrong_labels():
    ours, baseline, other_seed = shares(), shares("method=fedavg"), shares("seed=1")
    assert np.array_equal(ours["site-03"].given_labels, baseline["site-03"].given_labels)
    assert not np.array_equal(ours["site-03"].rows, other_seed["site-03"].rows)
