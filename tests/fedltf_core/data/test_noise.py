import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedltf_core.data.dataset import Dataset, Split
from fedltf_core.data.noise import LabelSpace, corrupt, read_class_map
from fedltf_core.data.public.catalogue import ASYMMETRIC_MAPS, CIFAR100_BLOCK_MAP
from fedltf_core.data.shares import split_among_sites
from fedltf_core.errors import SettingsError
from tests.support.runs import settings_for


def noisy(labels, kind, rate, classes=10, class_map=None, seed=0):
    space = LabelSpace(classes, class_map or {})
    return corrupt(labels, kind, rate, space, np.random.default_rng(seed))


def shares(*overrides, classes=10, images=None, only=None):
    labels = np.arange(2000) % classes
    images = np.zeros((2000, 1, 1, 1), np.uint8) if images is None else images
    split = Split(images, labels, true_labels=labels, paths=np.arange(2000).astype(str))
    dataset = Dataset(tuple(map(str, range(classes))), split, split)
    return split_among_sites(dataset, settings_for(*overrides), only)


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
    assert (
        noisy(np.arange(10), "asymmetric", 1.0, 10, ASYMMETRIC_MAPS[data]).tolist() == at_full_rate
    )
    labels = np.arange(20000) % 10
    realised = (noisy(labels, "asymmetric", 0.4, 10, ASYMMETRIC_MAPS[data]) != labels).mean()
    assert realised == pytest.approx(0.4 * share, abs=0.01)


def test_cifar100_cycles_within_superclasses_or_within_blocks():
    class_map = ASYMMETRIC_MAPS["cifar100"]
    assert sorted(class_map) == sorted(class_map.values()) == list(range(100))
    assert (class_map[4], class_map[95]) == (30, 4)
    assert (CIFAR100_BLOCK_MAP[4], CIFAR100_BLOCK_MAP[95]) == (0, 96)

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


@given(count=st.integers(0, 200), percent=st.integers(0, 100), classes=st.integers(2, 20))
def test_pair_flip_moves_exactly_the_floor_to_the_next_class(count, percent, classes):
    labels = np.arange(count) % classes
    steps = (noisy(labels, "pairflip", percent / 100, classes) - labels) % classes
    assert (steps.sum(), steps.max(initial=0) <= 1) == (count * percent // 100, True)


def test_per_site_noise_leaves_some_sites_clean_and_draws_from_every_class():
    dealt = shares("noise=per_site", "partition.sites=100", classes=20)
    rates = np.array([share.noise_rate for share in dealt.values()])

    assert (rates > 0).mean() == pytest.approx(0.4, abs=0.12)
    assert rates[rates > 0].mean() == pytest.approx(0.75 * 19 / 20, abs=0.07)
    wrong = [
        share.given_labels[share.given_labels != share.true_labels] for share in dealt.values()
    ]
    assert set(np.concatenate(wrong)) == set(range(20))


@pytest.mark.parametrize("seed", range(3))
def test_fednoros_variant_has_exactly_the_floor_of_noisy_sites(seed):
    variant = ("noise=per_site", "noise.exact=true", "noise.most=0.7", "noise.rate=0.39")
    rates = sorted(share.noise_rate for share in shares(*variant, f"seed={seed}").values())
    assert rates[:7] == [0] * 7
    assert 0.35 < rates[7] <= rates[9] < 0.75


@pytest.mark.parametrize("rate", [0, 0.2, 0.5])
def test_instance_noise_gives_like_images_the_same_wrong_label_at_every_site(rate):
    looks = np.arange(2000) // 10 % 2
    halves = np.kron(255 * np.eye(2, dtype=np.uint8), np.ones(4050, np.uint8))
    images = halves.reshape(2, 1, 90, 90)[looks]
    dealt = shares("noise=instance", f"noise.rate={rate}", images=images).values()

    rows, given = (np.concatenate([getattr(s, k) for s in dealt]) for k in ("rows", "given_labels"))
    wrong = given != rows % 10
    assert wrong.mean() == pytest.approx(rate, abs=0.03 if rate else 0)
    if rate:
        kinds = looks[rows] * 10 + rows % 10
        usual = np.array([np.bincount(given[wrong & (kinds == k)]).argmax() for k in range(20)])
        assert (given == usual[kinds])[wrong].mean() > 0.9
        assert (usual[:10] != usual[10:]).sum() >= 5


@pytest.mark.parametrize("kind", ["symmetric", "pairflip"])
def test_andc_limits_a_sites_labels_and_dcan_its_images_too(kind):
    setting = (f"noise.kind={kind}", "partition=classes", "partition.classes_per_site=3")
    before, after = shares("noise=andc", *setting), shares("noise=dcan", *setting)

    assert sum((s.given_labels != s.true_labels).sum() for s in before.values()) == 800
    assert all(len(set(s.given_labels)) == 3 < len(set(s.true_labels)) for s in before.values())
    for share in after.values():
        held, wrong = np.unique(share.true_labels), share.given_labels != share.true_labels
        assert (set(share.given_labels), wrong.sum()) == (set(held), len(wrong) * 2 // 5)
        steps = (held.searchsorted(share.given_labels) - held.searchsorted(share.true_labels)) % 3
        assert set(steps[wrong]) == ({1} if kind == "pairflip" else {1, 2})


def test_under_dcan_a_site_with_one_class_stays_clean():
    dealt = shares("noise=dcan", "partition=classes", "partition.classes_per_site=1")
    assert [share.noise_rate for share in dealt.values()] == [0] * 10


@pytest.mark.parametrize("noise", ["pairflip", "per_site", "instance", "andc", "dcan"])
def test_a_site_alone_works_out_the_labels_that_the_server_does(noise):
    for name, share in shares(f"noise={noise}").items():
        alone = shares(f"noise={noise}", only=name)[name]
        assert np.array_equal(alone.given_labels, share.given_labels)


def test_a_users_class_map_replaces_the_papers():
    share = shares("noise=asymmetric", "noise.map=[1:3, 3:1]", "noise.rate=1", "partition.sites=1")
    assert share["site-00"].given_labels[:6].tolist() == [0, 3, 2, 1, 4, 5]


def test_a_class_map_goes_by_name_before_number():
    classes = ["Café", "a:b", "0", "dog"]
    assert read_class_map(["CAFE\u0301 : a:b", "0:dog", "3:1"], classes) == {0: 1, 2: 3, 3: 1}
    for pairs in (["dog"], ["dog:cat"], ["dog:dog"], ["dog:0", "3:1"]):
        with pytest.raises(SettingsError, match=r"noise\.map .*dog"):
            read_class_map(pairs, classes)


@given(st.lists(st.text("ab01: ", max_size=5), max_size=3))
def test_any_class_map_is_read_or_refused(pairs):
    try:
        class_map = read_class_map(pairs, ["a", "b", "a:b"])
    except SettingsError:
        return
    assert len(class_map) == len(pairs)
    assert all(true != given and {true, given} <= {0, 1, 2} for true, given in class_map.items())
