"""The closed-form probe, against scikit-learn's ridge regression."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from torch import nn

from fedltf_core.training.ridge import STRENGTHS, RidgeFit, RidgeSums, leave_one_out

CLASSES = 3


def problem(seed, images=40, width=6, offset=0.0):
    draws = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (images,), generator=draws)
    centres = torch.randn(CLASSES, width, generator=draws)
    return offset + centres[labels] + torch.randn(images, width, generator=draws), labels


def fitted(features, labels, parts, weights=None):
    sums = [RidgeSums.of(features[rows], labels[rows], CLASSES).as_statistics() for rows in parts]
    weighted = list(zip(weights or [1] * len(parts), sums, strict=True))
    fit = RidgeFit(features.shape[1], CLASSES)
    fit.solve(RidgeSums(**{name: sum(w * each[name] for w, each in weighted) for name in sums[0]}))
    return fit


def scores_of(fit, features, strength):
    layer = nn.Linear(features.shape[1], CLASSES)
    fit.write_layer(layer, strength)
    return layer(features).detach()


def reference(features, labels, strength, weights=None, without=None):
    x, weights = features.double().numpy(), np.ones(len(labels)) if weights is None else weights
    centred = x - np.average(x, axis=0, weights=weights)
    ridge = Ridge(strength * np.average((centred**2).sum(axis=1), weights=weights))
    kept = weights * (np.arange(len(labels)) != without)
    return ridge.fit(x, np.eye(CLASSES)[labels], sample_weight=kept).predict(x)


@given(
    seed=st.integers(0, 999),
    sites=st.lists(st.integers(0, 4), min_size=40, max_size=40),
    width=st.sampled_from([1, 6, 60]),
    offset=st.sampled_from([0.0, 100.0]),
    strength=st.sampled_from(STRENGTHS),
)
def test_any_partition_gives_the_central_solution(seed, sites, width, offset, strength):
    features, labels = problem(seed, width=width, offset=offset)
    parts = [torch.tensor(sites) == site for site in range(5)]

    scores = scores_of(fitted(features, labels, parts), features, strength)

    np.testing.assert_allclose(scores, reference(features, labels, strength), atol=2e-3)


@given(seed=st.integers(0, 999), weight=st.sampled_from([1.0, 0.1]), row=st.integers(0, 19))
def test_held_out_scores_are_those_of_a_fit_without_the_image(seed, weight, row):
    (features, labels), ours = problem(seed), slice(20)
    fit = fitted(features, labels, [ours, slice(20, 40)], [weight, 1])

    leverage, _ = fit.cross_validate(
        features[ours], labels[ours], torch.tensor([0.3]), weight=weight
    )
    scores = leave_one_out(scores_of(fit, features[ours], 0.3), labels[ours], leverage[:, 0])

    expected = reference(features, labels, 0.3, np.repeat([weight, 1], 20), without=row)
    np.testing.assert_allclose(scores[row], expected[row], atol=1e-4)


def test_the_trial_favours_a_stronger_ridge_when_labels_are_wrong():
    features, labels = problem(0, images=300, width=200)
    features *= torch.logspace(0, -1.5, 200)
    wrong = torch.where(torch.arange(300) % 2 == 0, labels, labels.roll(1))

    def chosen(given):
        fit = fitted(features, given, [slice(300)])
        return fit.cross_validate(features, given, torch.tensor(STRENGTHS), weight=1)[1].argmax()

    assert chosen(wrong) > chosen(labels)


def test_without_any_image_every_score_is_zero():
    features, labels = problem(0)
    assert not scores_of(fitted(features, labels, [slice(0)]), features, 1).any()
