"""The axes that tell unfamiliar images, fitted from sums."""

import pytest
import torch
from sklearn.metrics import roc_auc_score

from fedltf_core.unfamiliar import distance_counts, fit_axes, spread_sums

WIDTH = 128


def images(count, seed, kind=0):
    """Each kind has a centre of its own, and varies mostly along a few directions."""
    fixed, draws = (torch.Generator().manual_seed(each) for each in (1000 + kind, seed))
    centre, directions = torch.randn(WIDTH, generator=fixed), torch.randn(6, WIDTH, generator=fixed)
    along = torch.randn(count, 6, generator=draws) @ directions
    return 3 * centre + 0.5 * along + torch.randn(count, WIDTH, generator=draws)


def fitted(*sites, labels=None, min_images=1):
    def answer(features, task, sent):
        rows = torch.arange(len(features))
        if task == "spread":
            return spread_sums(features, rows % 5, rows, sent)
        given = rows % 2 if labels is None else labels
        return distance_counts(features, rows % 5, given, sent, classes=2, min_images=min_images)

    def ask(task, sent, shapes):
        answers = [answer(site, task, sent) for site in sites]
        assert {key: tuple(x.shape) for key, x in answers[0].items()} == shapes
        return {key: sum(each[key].double() for each in answers) for key in shapes}

    return fit_axes(ask, WIDTH, 2, unit_length=True)


def lost(axes, features, taken_for=0):
    predicted = torch.full((len(features),), taken_for)
    return float(axes.are_unfamiliar(features, predicted).double().mean())


@pytest.mark.parametrize("min_images", [1, 5])
def test_foreign_images_are_told_and_few_familiar_ones_are_lost(min_images):
    axes = fitted(images(500, 0), images(500, 1), min_images=min_images)

    assert lost(axes, images(500, 2, kind=1)) == 1
    assert 0 < lost(axes, images(4000, 3)) <= 0.025
    assert lost(axes, torch.full((1, WIDTH), torch.nan)) == 1


def test_a_small_site_whose_images_vary_more_keeps_its_labels():
    def blurred(count, seed):
        extra = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed + 50))
        return images(count, seed) + 0.7 * extra

    assert lost(fitted(images(3000, 0), blurred(60, 1)), blurred(1000, 2)) < 0.12


def test_one_stray_image_in_a_small_class_does_not_turn_the_check_off():
    features = torch.cat([images(1, 0, kind=2), images(999, 1)])

    axes = fitted(features, labels=(torch.arange(1000) < 10).long())

    assert lost(axes, images(500, 2, kind=1)) == 1


def test_a_class_of_a_few_images_keeps_its_labels():
    features = torch.cat([images(3, 0, kind=2), images(997, 1)])

    axes = fitted(features, labels=(torch.arange(1000) < 3).long())

    assert lost(axes, images(500, 2, kind=2), taken_for=1) == 0


@pytest.mark.parametrize(("count", "most_axes"), [(100, 1), (1000, 16)])
def test_few_images_get_few_axes_which_hardly_tell_who_was_trained_on(count, most_axes):
    axes = fitted(members := images(count, 0))

    distances = axes.distances(torch.cat([members, images(2000, 1)]))

    assert axes.directions.shape == (WIDTH, most_axes)
    assert roc_auc_score([0] * count + [1] * 2000, distances) < 0.6


def test_too_few_images_get_none():
    assert fitted(images(20, 0)) is None
