"""Curves of sensitivity against false alarms, from histograms."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedltf_core.targets import Target
from fedltf_core.thresholds import probability_text


def curves_of(logits, *rest, **options):
    return Target(tuple("abc"[: logits.shape[1]])).curves(logits, *rest, **options)


def scored(images, seed=0, scale=1.0):
    """Return calibrated logits for two even classes, and the true classes."""
    true = torch.arange(images) % 2
    margin = 4 * true - 2 + 2 * torch.randn(images, generator=torch.Generator().manual_seed(seed))
    return scale * torch.stack([0 * margin, margin], dim=1), true


def found(curves, sensitivity, scale=1.0):
    logits, true = scored(40000, seed=9, scale=scale)
    raised = logits.double().softmax(dim=1)[:, 1] >= curves.at(1, sensitivity).threshold
    return float(raised[true == 1].double().mean()), float(raised[true == 0].double().mean())


@pytest.mark.parametrize("scale", [0.3, 1.0, 5.0])
def test_the_area_and_the_thresholds_are_those_of_the_scores(scale):
    logits, true = scored(8000, scale=scale)

    curves = curves_of(logits, true)

    assert curves.auroc(1) == pytest.approx(roc_auc_score(true, logits[:, 1]), abs=0.002)
    point = curves.at(1, 0.95)
    assert found(curves, 0.95, scale) == pytest.approx((0.95, point.false_alarms), abs=0.02)
    assert point.real_alarms == pytest.approx(0.95 / (0.95 + point.false_alarms))


def test_the_posteriors_straighten_a_curve_that_wrong_labels_bend():
    logits, true = scored(8000)
    labels = torch.where(torch.arange(8000) % 10 < 2, 1 - true, true)
    posterior = (logits + torch.tensor([[0.8, 0.2], [0.2, 0.8]]).log()[labels]).softmax(dim=1)

    bent, straight = curves_of(logits, labels), curves_of(logits, labels, posterior)

    assert found(bent, 0.9)[0] > 0.97
    assert found(straight, 0.9)[0] == pytest.approx(0.9, abs=0.015)


@given(st.integers(10, 80), st.integers(1, 5), st.integers(0, 99))
def test_no_bin_holds_fewer_images_than_the_minimum(images, least, seed):
    counts = curves_of(*scored(images, seed), min_images=least).counts

    assert counts[counts > 0].min() >= least
    assert np.array_equal(counts.sum(axis=(1, 2)), [images, images])


def test_a_class_of_four_images_has_no_curve_and_a_diverged_model_no_skill():
    logits, true = scored(200)

    assert curves_of(logits[:8], true[:8]).auroc(1) is None
    assert curves_of(logits * torch.nan, true).auroc(1) == 0.5


def test_a_threshold_near_1_keeps_its_digits():
    assert [probability_text(x) for x in (0.99961234, 0.5, 0.0351234)] == [
        *("0.999612", "0.500", "0.0351")
    ]
