"""Small and clean sets are not slandered, and real noise is still found."""

import pytest
import torch

from fedltf_core.probe.alone import estimate_by_model
from fedltf_core.probe.labels import SiteLabels
from fedltf_core.probe.noise import at_rate, fit_noise
from fedltf_core.probe.noise_range import noise_range
from fedltf_core.probe.suspects import score_labels
from tests.support.probe import estimate_of, site_of, symmetric


def clusters(images, distance, *, wrong=0.0, classes=4, seed=0):
    """Return features, given labels and true ones."""
    draws, true = torch.Generator().manual_seed(seed), torch.arange(images) % classes
    features = distance * torch.eye(16)[true] + torch.randn(images, 16, generator=draws)
    shifts = torch.randint(1, classes, (images,), generator=draws)
    return features, (true + shifts * (torch.arange(images) < wrong * images)) % classes, true


def by_any_model(features, labels):
    """The model has learnt every label by heart."""
    site = site_of(features, labels, 4)
    return score_labels(
        estimate_by_model(site, torch.eye(4)[labels], trained_on=len(labels)), site.labels
    )


def by_probe(features, labels):
    """The probe knows the classes as well as anything can, and claims that half are wrong."""
    estimate = estimate_of(2 * features[:, :4], symmetric(4, 0.5), len(labels))
    return score_labels(estimate, SiteLabels.plain(labels))


either = pytest.mark.parametrize("score", [by_any_model, by_probe])


@either
@pytest.mark.parametrize("distance", [0.0, 1.0, 2.0])
def test_a_weak_models_own_mistakes_are_not_wrong_labels(score, distance):
    results = [score(*clusters(100, distance, seed=seed)[:2]) for seed in range(4)]

    assert torch.cat([each.scores > 0.5 for each in results]).float().mean() <= 0.08
    assert [each.noise_range[0] for each in results] == [0] * 4


@either
def test_features_that_tell_nothing_give_no_rate_and_no_flag(score):
    result = score(*clusters(100, 0.0)[:2])

    assert result.noise_rate is None
    assert result.noise_range[1] > 0.7
    assert result.scores.max() < 0.5


@either
def test_clusters_that_are_not_the_classes_flag_nothing(score):
    features, _, _ = clusters(200, 10.0)

    assert score(features, torch.arange(200) // 50).scores.max() < 0.5


@either
@pytest.mark.parametrize(("images", "distance"), [(100, 3.0), (100, 30.0), (1000, 2.0)])
def test_real_noise_is_flagged_and_lies_in_the_range(score, images, distance):
    features, labels, true = clusters(images, distance, wrong=0.3)

    result = score(features, labels)

    flagged, wrong = result.scores > 0.5, labels != true
    assert wrong[flagged].float().mean() >= 0.75
    assert flagged[wrong].float().mean() >= 0.6
    assert 0 < result.noise_range[0] <= 0.3 <= result.noise_range[1]
    assert result.noise_rate == pytest.approx(0.3, abs=0.08)


@either
def test_one_blatant_error_in_a_clean_set_is_flagged(score):
    features, labels, _ = clusters(200, 8.0, wrong=1 / 200)

    assert (score(features, labels).scores > 0.5).nonzero().tolist() == [[0]]


@either
def test_under_five_labels_there_is_neither_rate_nor_range(score):
    result = score(*clusters(4, 3.0)[:2])

    assert (result.noise_rate, result.noise_range) == (None, None)


def test_the_range_narrows_with_more_labels():
    def width(images):
        features, labels, _ = clusters(images, 3.0, wrong=0.2)
        estimate = noise_range(3 * features[:, :4], labels[:, None], symmetric(4, 0.1))
        assert estimate.low <= 0.2 <= estimate.high
        return estimate.high - estimate.low

    assert width(2000) < 0.7 * width(60)


def test_the_noise_model_recovers_one_way_noise():
    features, _, true = clusters(2000, 3.0)
    labels = torch.where((true == 0) & (torch.arange(2000) < 600), 1, true)

    fitted, _ = fit_noise(3 * features[:, :4], labels[:, None], symmetric(4, 0.1))

    assert fitted[0].tolist() == pytest.approx([0.7, 0.3, 0, 0], abs=0.04)
    assert fitted.diag()[1:].min() > 0.95


def test_a_pattern_keeps_its_proportions_at_another_rate():
    pattern, mix = torch.tensor([[0.5, 0.5], [0.2, 0.8]]), torch.tensor([0.5, 0.5])

    scaled = at_rate(pattern, mix, torch.tensor(0.07))  # A fifth of its 0.35.

    assert scaled.flatten().tolist() == pytest.approx([0.9, 0.1, 0.04, 0.96])
