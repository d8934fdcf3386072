"""The ridge probe that one site would get from its own data alone."""

import torch
from torch import Tensor, nn

from fedltf_core.label_noise.reviewed_labels import Reviewed
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.training.balance import HeldOutSums, class_weights, label_trust
from fedltf_core.training.ridge import STRENGTHS, RidgeFit, RidgeSums, leave_one_out


@torch.no_grad()
def fit_alone(
    features: Tensor,
    labels: Tensor,
    classes: int,
    *,
    balance: bool,
    reviewed: Reviewed | None = None,
) -> nn.Linear:
    """Fit a ridge regression, with the strength chosen as the federation's is.

    Args:
        features: Shape (images, features), on the CPU.
        labels: The given labels, shape (images,).
        balance: Take all the steps of the federation's balanced probe. Without it, the regression
            is plain, and takes every label for right.
        reviewed: Those labels count for more in a balanced probe, and are never doubted.
    """
    mean = features.mean(dim=0)
    reduced, basis = features - mean, None
    if len(labels) < features.shape[1]:  # The solution lies in the smaller space that they span.
        basis = torch.linalg.qr(reduced.T).Q
        reduced = reduced @ basis
    if balance:
        weights = (reviewed or Reviewed.none_of(labels)).weights()
        _, logits = _fit_balanced(reduced, labels, classes, weights)
        trust = label_trust(logits, labels, reviewed=reviewed)
        probe, _ = _fit_balanced(reduced, labels, classes, weights * trust)
    else:
        probe = _fit_plain(reduced, labels, classes)
    probe.write_head(head := nn.Linear(reduced.shape[1], classes))
    layer = nn.Linear(features.shape[1], classes)
    layer.weight.copy_(head.weight if basis is None else head.weight @ basis.T)
    layer.bias.copy_(head.bias - layer.weight @ mean)
    return layer


def _fit_plain(features: Tensor, labels: Tensor, classes: int) -> NoiseAwareProbe:
    fit, probe = RidgeFit(features.shape[1], classes), NoiseAwareProbe(features.shape[1], classes)
    fit.solve(RidgeSums.of(features, labels, classes))
    strongest_first = torch.tensor(STRENGTHS[::-1])
    _, agreement = fit.cross_validate(features, labels, strongest_first, weight=1)
    fit.write_layer(probe.layer, float(strongest_first[agreement.argmax()]))
    return probe


def _fit_balanced(
    features: Tensor, labels: Tensor, classes: int, trust: Tensor
) -> tuple[NoiseAwareProbe, Tensor]:
    """Return the probe, and its held-out logits of shape (images, classes)."""
    fit, probe = RidgeFit(features.shape[1], classes), NoiseAwareProbe(features.shape[1], classes)
    weights = trust * class_weights(labels.bincount(trust, classes))[labels].float()
    fit.solve(RidgeSums.of(features, labels, classes, weights))
    leverages, sums = HeldOutSums.of(fit, features, labels, torch.tensor(STRENGTHS), weights)
    best = sums.best_strength(fit)
    fit.write_layer(probe.layer, STRENGTHS[best])
    sums.calibrate(probe, fit, best)
    scores = leave_one_out(probe.layer(features), labels, leverages[:, best])
    return probe, probe.logit_scale * scores @ probe.correction
