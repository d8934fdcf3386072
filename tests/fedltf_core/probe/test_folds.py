"""Which images stay together, and how they are dealt into folds."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.probe import look_alikes
from fedltf_core.probe.folds import FOLDS
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.look_alikes import with_look_alikes
from tests.support.probe import folds_of, grouped


def things(count, seed=0, spread=1.0, around=2.0):
    return around + spread * torch.randn(count, 512, generator=torch.Generator().manual_seed(seed))


def found(*parts):
    features = torch.cat(parts)
    return with_look_alikes(features, torch.arange(len(features)), classes=3)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 25)), min_size=1, max_size=80))
def test_a_group_lies_in_one_fold(rows):
    labels, groups = torch.tensor(rows).T
    groups = groups.unique(return_inverse=True)[1]

    folds = folds_of(grouped(labels, groups))

    assert ((folds >= 0) & (folds < FOLDS)).all()
    assert len((groups * FOLDS + folds).unique()) == len(groups.unique())


@given(counts=st.lists(st.integers(1, 40), min_size=1, max_size=4), least=st.integers(1, 6))
def test_a_class_is_spread_evenly_over_as_many_folds_as_keep_the_minimum(counts, least):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))

    folds = folds_of(SiteLabels.plain(labels), min_images=least)

    for label, count in enumerate(counts):
        sizes = folds[labels == label].unique(return_counts=True)[1]
        assert len(sizes) == min(FOLDS, max(1, count // least))
        assert sizes.max() - sizes.min() <= 1


def test_one_more_image_moves_few_others():
    before, after = (folds_of(SiteLabels.plain(torch.zeros(n, dtype=int))) for n in (500, 501))
    assert (before != after[:500]).sum() < FOLDS


def test_a_group_that_other_sites_hold_has_the_same_fold_at_each():
    folds = [
        folds_of(SiteLabels.plain(torch.arange(images) % classes), shared=range(6))[:6]
        for images, classes in ((7, 2), (40, 3))
    ]
    assert torch.equal(*folds)


def test_an_image_that_is_not_trained_on_takes_the_fold_of_its_group_or_else_none():
    labels = grouped(torch.tensor([0, 1, 0, 1]), torch.tensor([0, 1, 0, 2]))

    folds = folds_of(labels, trained=2)

    assert (folds[2], folds[3]) == (folds[0], FOLDS)


@pytest.mark.parametrize("others", [20, 300])
@pytest.mark.parametrize("moves", [False, True])
def test_the_50_frames_of_a_video_are_one_group(others, moves):
    jitter = things(50, 1, spread=0.1, around=0)
    frames = things(1, 2) + (jitter.cumsum(dim=0) if moves else jitter)

    groups = found(frames, things(others))

    assert groups.bincount()[groups].tolist() == [50] * 50 + [1] * others


def test_a_site_of_20_images_finds_its_views_and_nothing_else():
    views = things(4).repeat_interleave(5, dim=0) + things(20, 1, spread=0.5, around=0)

    assert found(things(20)).tolist() == list(range(20))
    assert (found(views).view(4, 5) == found(views)[::5, None]).all()
    assert len(found(views).unique()) == 4


def test_a_distinct_class_of_12_is_not_one_thing():
    distinct = things(12, 1, spread=0.5, around=things(1, 2))

    assert len(found(distinct, things(300))[:12].unique()) == 12


@pytest.mark.parametrize(("clumps", "groups"), [(3, 60), (4, 4)])
def test_clumps_are_videos_if_they_outnumber_the_classes(clumps, groups):
    frames = things(clumps).repeat_interleave(20, dim=0) + things(20 * clumps, 1, 0.1, around=0)

    assert len(found(frames).unique()) == groups


def test_given_groups_stay_and_are_not_chained_into_one():
    features = things(100).repeat(2, 1) + things(200, 1, spread=0.5, around=0)
    patients = torch.cat([torch.arange(100) // 10, torch.arange(100) % 10 + 10])

    assert torch.equal(with_look_alikes(features, patients, 3), patients)


def test_a_large_site_is_searched_in_parts(monkeypatch):
    monkeypatch.setattr(look_alikes, "_LEAF_IMAGES", 128)

    groups = found(things(500), things(500) + things(500, 1, spread=0.1, around=0))

    assert (groups[:500] == groups[500:]).float().mean() > 0.97
    assert groups.bincount().max() == 2


@pytest.mark.parametrize("images", [0, 1, 2, 3, 30])
def test_blank_images_are_no_fault(images):
    assert len(found(torch.zeros(images, 4))) == images
