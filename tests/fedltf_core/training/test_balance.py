"""The balanced probe's arithmetic, and what it does for a rare class."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.training.balance import (
    HeldOutSums,
    class_weights,
    hides_rare_class,
    is_uneven,
    label_trust,
)
from fedltf_core.training.local_probe import fit_alone
from fedltf_core.training.ridge import RidgeFit, RidgeSums, leave_one_out


def clusters(counts, seed, width=64, distance=3.0):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return 5 + distance * torch.eye(width)[labels] + noise, labels


def recalls(layer, classes):
    features, labels = clusters([500] * classes, seed=99, width=layer.in_features)
    return (layer(features).argmax(dim=1) == labels).view(classes, -1).float().mean(dim=1)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([360, 840, 600, 600], False),
        ([70, 30], False),
        ([50, 50, 0], False),
        ([0, 0], False),
        ([80, 20], True),
        ([220, 220, 220, 220, 220, 70], True),
    ],
)
def test_uneven_means_a_label_under_half_the_mean_count(counts, expected):
    assert is_uneven(torch.tensor(counts)) is expected


@pytest.mark.parametrize(
    ("counts", "predicted", "expected"),
    [
        ([220, 220, 220, 120], [250, 250, 250, 30], True),
        ([360, 840, 600, 600], [600, 600, 600, 600], False),
        ([200, 200, 200, 200], [250, 250, 250, 50], False),
        ([50, 50, 0], [50, 50, 0], False),
    ],
)
def test_a_scarce_label_that_is_hardly_predicted_is_a_hidden_rare_class(
    counts, predicted, expected
):
    assert hides_rare_class(*torch.tensor([counts, predicted]).float()) is expected


def test_class_weights_even_the_totals_and_keep_their_sum():
    assert class_weights(torch.tensor([90, 10, 0])).tolist() == pytest.approx([50 / 90, 5, 1])


def test_weighted_sums_give_scikit_learns_held_out_errors():
    features, labels = clusters([12, 9, 3], seed=0, width=5)
    weights = 0.1 + 3 * torch.rand(24, generator=torch.Generator().manual_seed(0))
    parts = [RidgeSums.of(features[i::2], labels[i::2], 3, weights[i::2]) for i in range(2)]
    fit, probe = RidgeFit(5, 3), NoiseAwareProbe(5, 3)
    fit.solve(RidgeSums(**{name: sum(vars(p)[name] for p in parts) for name in vars(parts[0])}))

    leverages, sums = HeldOutSums.of(fit, features, labels, torch.tensor([2.0]), weights)
    fit.write_layer(probe.layer, 2.0)
    sums.calibrate(probe, fit, 0)

    x, y, w = features.double().numpy(), np.eye(3)[labels], weights.double().numpy()
    ridge = Ridge(2 * np.average(np.square(x - np.average(x, 0, w)).sum(axis=1), weights=w))
    errors = np.array([ridge.fit(x, y, w * (np.arange(24) != i)).predict(x)[i] for i in range(24)])
    errors -= y
    assert sums.residuals[0] == pytest.approx(w @ errors, abs=1e-3)
    assert sums.squared_errors[0] == pytest.approx(w @ np.square(errors).sum(axis=1), rel=1e-4)
    scores = leave_one_out(probe.layer(features), labels, leverages[:, 0]) @ probe.correction
    assert (weights @ scores).tolist() == pytest.approx(w @ y, abs=1e-3)


@pytest.mark.parametrize("width", [64, 600])
def test_balance_finds_a_class_that_a_plain_fit_never_predicts(width):
    features, labels = clusters([490, 10], seed=0, width=width)

    plain, balanced = (
        recalls(fit_alone(features, labels, 2, balance=balance), 2) for balance in (False, True)
    )

    assert balanced.min() > 0.75
    assert balanced.mean() > plain.mean() + 0.05


def test_a_rare_class_is_learnt_although_most_of_its_labels_are_wrong():
    features, true = clusters([400, 400, 400, 20], seed=1)
    labels = torch.where(torch.arange(len(true)) % 20 == 0, 3, true)  # 60 wrong, to 20 right.

    assert recalls(fit_alone(features, labels, 4, balance=True), 4).min() > 0.8


@pytest.mark.parametrize("labels", [[0], [1] * 6, [0, 0, 0, 2]])
@pytest.mark.parametrize("features", [torch.zeros, torch.eye])
def test_degenerate_sites_get_a_finite_probe(labels, features):
    layer = fit_alone(features(len(labels), 5), torch.tensor(labels), 3, balance=True)

    assert layer.weight.isfinite().all()
    assert layer.bias.isfinite().all()


def test_trust_singles_out_no_fewer_images_than_the_minimum():
    true = torch.arange(200) % 2
    logits, labels = 8.0 * torch.eye(2)[true], true.clone()
    labels[0:20:2], labels[1] = 1, 0  # Ten wrong labels of class 1, and one of class 0.

    free, guarded = (label_trust(logits, labels, min_images=least) for least in (1, 5))

    assert ((free < 0.5) == (labels != true)).all()
    assert guarded[labels == 1].tolist() == free[labels == 1].tolist()
    assert guarded[labels == 0].tolist() == pytest.approx([90 / 91] * 91, abs=0.005)
