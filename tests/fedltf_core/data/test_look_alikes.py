"""Which images are taken to show one thing."""

import pytest
import torch

from fedltf_core.data import look_alikes
from fedltf_core.data.look_alikes import with_look_alikes


def things(count, seed=0, spread=1.0, around=2.0):
    return around + spread * torch.randn(count, 512, generator=torch.Generator().manual_seed(seed))


def found(*parts):
    features = torch.cat(parts)
    return with_look_alikes(features, torch.arange(len(features)), classes=3)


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


def test_the_classes_of_a_site_of_21_images_are_not_three_things():
    images = things(3).repeat_interleave(7, dim=0) + things(21, 1, spread=0.5, around=0)

    assert len(found(images).unique()) == 21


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
