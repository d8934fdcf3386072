import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.data.partition import PARTITIONS, partition
from fedltf_core.errors import SettingsError
from fedltf_core.settings.groups import PartitionSettings


def split(labels, seed=0, **settings):
    return partition(labels, PartitionSettings(**settings), np.random.default_rng(seed))


@given(
    kind=st.sampled_from(list(PARTITIONS)),
    sites=st.integers(1, 12),
    classes=st.integers(1, 12),
    extra=st.integers(0, 99),
    alpha=st.floats(1, 100),
    seed=st.integers(0, 999),
)
def test_every_image_goes_to_one_site_and_the_seed_decides_which(
    kind, sites, classes, extra, alpha, seed
):
    labels = np.random.default_rng(seed).integers(0, classes, 200 * sites + extra)

    parts = split(labels, seed, type=kind, sites=sites, alpha=alpha)

    sizes = [len(part) for part in parts]
    assert len(parts) == sites
    assert min(sizes) >= 10
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(labels)))
    assert kind != "iid" or max(sizes) - min(sizes) <= 1
    assert all(map(np.array_equal, parts, split(labels, seed, type=kind, sites=sites, alpha=alpha)))


def test_a_smaller_alpha_makes_sites_more_one_sided():
    labels = np.arange(6000) % 10

    def top_class_share(alpha):
        parts = split(labels, type="dirichlet", sites=10, alpha=alpha)
        return np.mean([np.bincount(labels[part]).max() / len(part) for part in parts])

    assert top_class_share(0.1) > top_class_share(0.5) > 0.2 > top_class_share(100)


def test_a_site_that_has_its_part_gets_no_further_class():
    labels = np.arange(6000) % 10
    for part in split(labels, type="dirichlet", sites=10, alpha=0.1):
        assert (labels[part] < labels[part].max()).sum() < 600


def test_too_many_sites_are_refused_with_the_most_that_fit():
    with pytest.raises(SettingsError, match=r"partition\.sites to 9 or fewer"):
        split(np.zeros(99, int), type="iid", sites=10)


@pytest.mark.parametrize("alpha", [1e-3, 1e-300])
def test_an_impossible_dirichlet_split_is_refused(alpha):
    with pytest.raises(SettingsError, match=r"Raise partition\.alpha"):
        split(np.arange(600) % 3, type="dirichlet", sites=50, alpha=alpha)


@given(sites=st.integers(1, 12), classes=st.integers(2, 12), data=st.data())
def test_each_site_holds_its_number_of_classes_and_no_class_is_lost(sites, classes, data):
    each = data.draw(st.integers(-(-classes // sites), classes))
    labels = np.arange(1000 * classes) % classes

    parts = split(labels, type="classes", sites=sites, alpha=10, classes_per_site=each)

    assert [len(set(labels[part])) for part in parts] == [each] * sites
    assert sum(map(len, parts)) == len(labels)


def test_by_default_a_site_holds_half_the_classes_and_some_unlabelled_images():
    labels = np.arange(1100) % 11 - 1
    parts = split(labels, type="classes", sites=4, alpha=10)
    assert all(len(set(labels[part])) == 6 and -1 in labels[part] for part in parts)


@pytest.mark.parametrize("each", [2, 11])
def test_a_number_of_classes_that_cannot_be_dealt_is_refused(each):
    with pytest.raises(SettingsError, match="from 3 to 10"):
        split(np.arange(1000) % 10, type="classes", sites=4, alpha=10, classes_per_site=each)


def test_quantity_skew_changes_the_sizes_and_not_the_mix():
    labels = np.arange(6000) % 10
    counts = np.array(
        [np.bincount(labels[p]) for p in split(labels, type="quantity", sites=8, alpha=1)]
    )
    assert np.ptp(counts, axis=1).max() == 0
    assert counts.max() > 4 * counts.min()
