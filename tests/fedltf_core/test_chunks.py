"""With many classes, the work is cut into chunks. That must not change what it finds."""

import pytest
import torch

from fedltf_core import arrays
from fedltf_core.probe import noise_range as ranges
from fedltf_core.probe import site
from fedltf_core.probe.alone import fit_alone
from fedltf_core.probe.noise import fit_noise
from tests.support.probe import site_of, symmetric

CLASSES, IMAGES, WRONG_LABELS = 6, 300, 67


def whole_and_cut(monkeypatch, compute, gap=4):
    random = torch.Generator().manual_seed(0)
    true, other = torch.randint(CLASSES, (2, IMAGES), generator=random)
    logits = gap * torch.eye(CLASSES)[true] + torch.randn(IMAGES, CLASSES, generator=random)
    labels = torch.where(torch.rand(IMAGES, generator=random) < 0.3, other, true)
    assert (labels != true).sum() == WRONG_LABELS
    whole = compute(logits, labels)
    monkeypatch.setattr(arrays, "FEW_CLASSES", 2)
    monkeypatch.setattr(arrays, "_VALUES_AT_ONCE", 110 * CLASSES)
    monkeypatch.setattr(site, "_VALUES_AT_ONCE", 110 * CLASSES)
    assert len(arrays.row_chunks(logits)) == 3
    return whole, compute(logits, labels)


def test_only_many_classes_are_cut():
    assert arrays.rows_at_once(10**7, 100, per_class=17) == 10**7
    assert arrays.rows_at_once(4096, 1000, per_class=17) == 123
    assert arrays.rows_at_once(0, 10) == arrays.rows_at_once(23, 5000, per_class=5000) == 1


def test_the_noise_model_is_the_same_in_chunks(monkeypatch):
    whole, cut = whole_and_cut(
        monkeypatch, lambda x, y: fit_noise(x, y[:, None], symmetric(CLASSES, 0.1))
    )
    torch.testing.assert_close(cut, whole, atol=0.01, rtol=0)


def noise_range(logits, labels):
    _, fitted = fit_alone(site_of(logits, labels, CLASSES))
    estimate = ranges.noise_range(fitted.logits, labels[:, None], fitted.transition_matrix)
    return estimate.low, estimate.high


@pytest.mark.slow
def test_the_noise_range_is_the_same_a_rate_at_a_time(monkeypatch):
    whole, cut = whole_and_cut(monkeypatch, noise_range, gap=2)
    assert cut == pytest.approx(whole, abs=0.003)


@pytest.mark.slow
def test_clear_clusters_give_a_narrow_range_around_the_truth_either_way(monkeypatch):
    # Here a low rate's scale reaches its floor, which ends a joint fit sooner than separate ones.
    for low, high in whole_and_cut(monkeypatch, noise_range):
        assert high - 0.05 < low < WRONG_LABELS / IMAGES < high


def test_the_probe_is_the_same_in_chunks(monkeypatch):
    whole, cut = whole_and_cut(monkeypatch, lambda x, y: fit_alone(site_of(x, y, CLASSES))[0])
    torch.testing.assert_close(cut, whole, atol=0.01, rtol=0)
