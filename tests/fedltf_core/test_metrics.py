import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from fedltf_core.metrics import ClassCounts, clearly_above, confidence_histogram, wilson_interval


def counts(images, correct):
    return ClassCounts(np.array([images, images, correct], float))


@given(st.integers(1, 5000), st.floats(0, 1))
def test_the_interval_is_wilsons(images, share):
    correct = round(share * images)
    expected = binomtest(correct, images).proportion_ci(method="wilson")
    assert wilson_interval(correct, images) == pytest.approx(100 * np.array(expected), abs=0.01)


@pytest.mark.parametrize(("images", "recalls"), [([990, 10], [0.95, 0.7]), ([30] * 5, [0.8] * 5)])
def test_the_balanced_interval_holds_the_truth_about_95_times_in_100(images, recalls):
    draws = np.random.default_rng(0).binomial(images, recalls, (1000, len(images)))
    intervals = np.array([counts(images, correct).balanced_interval for correct in draws])
    truth = 100 * np.mean(recalls)
    assert 0.92 < np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) < 0.985


@pytest.mark.parametrize(
    ("images", "correct", "weak"),
    [
        ([100, 100, 100], [70, 65, 6], [2]),
        ([100, 100, 100], [95, 90, 60], []),
        ([100, 100, 1], [70, 65, 0], []),  # One image shows nothing.
        ([100, 0], [10, 0], []),
    ],
)
def test_a_weak_class_is_far_below_the_others_and_not_by_chance(images, correct, weak):
    assert counts(images, correct).weak_classes == weak


def test_a_gap_is_clear_only_with_enough_images():
    def clear(images):
        high, low = (wilson_interval(share * images, images) for share in (0.8, 0.6))
        return clearly_above(80, high, 60, low)

    assert (clear(20), clear(100)) == (False, True)


def test_a_bin_with_too_few_images_is_merged_downwards():
    confidences = torch.tensor([0.99, 0.91, 0.91, 0.71, 0.55])
    logits, labels = (
        torch.stack([confidences, 1 - confidences], dim=1).log(),
        torch.tensor([0, 0, 1, 0, 0]),
    )

    whole, merged = (confidence_histogram(logits, labels, least) for least in (1, 3))

    assert whole[:, [49, 45, 35, 27]].tolist() == [[1, 2, 1, 1], [1, 1, 1, 1]]
    assert (merged[:, 45].tolist(), merged.sum(axis=1).tolist()) == ([3, 2], [3, 2])
