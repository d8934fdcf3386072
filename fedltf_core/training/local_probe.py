"""The ridge probe that one site would get from its own data alone."""

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedltf_core.training.ridge import STRENGTHS, leave_one_out, soft_agreement


@torch.no_grad()
def fit_alone(features: Tensor, labels: Tensor, classes: int, *, balance: bool) -> nn.Linear:
    """Fit a ridge regression, at the strength with the best leave-one-out agreement.

    Args:
        features: Shape (images, features), on the CPU.
        labels: The given labels, shape (images,).
        balance: Weigh each class alike, and not each image.
    """
    counts = labels.bincount(minlength=classes)
    weights = 1 / counts[labels].double() if balance else torch.ones(len(labels)).double()
    weights *= len(labels) / weights.sum()
    features, targets = features.double(), one_hot(labels, classes).double()
    feature_mean, label_mean = (weights @ each / len(labels) for each in (features, targets))
    centred, roots = features - feature_mean, weights.sqrt()[:, None]
    scaled = roots * centred
    # With fewer images than features, the smaller Gram matrix gives the same axes.
    if len(labels) < features.shape[1]:
        spectrum, left = torch.linalg.eigh(scaled @ scaled.T)
        axes = scaled.T @ left / spectrum.clamp_min(1e-9 * spectrum.sum() + 1e-30).sqrt()
    else:
        spectrum, axes = torch.linalg.eigh(scaled.T @ scaled)
    along, unit = centred @ axes, max(float(spectrum.sum()) / len(labels), 1e-12)
    projected = (weights[:, None] * along).T @ (targets - label_mean)

    def shrinking(strength: float) -> Tensor:
        factors: Tensor = 1 / (spectrum.clamp_min(0) + unit * strength)
        return factors

    def agreement(strength: float) -> float:
        scores = along @ (shrinking(strength)[:, None] * projected) + label_mean
        leverage = weights * (along.square() @ shrinking(strength) + 1 / len(labels))
        held_out = leave_one_out(scores, labels, leverage)
        return float(weights @ soft_agreement(held_out[:, None], labels)[:, 0])

    solution = axes @ (shrinking(max(reversed(STRENGTHS), key=agreement))[:, None] * projected)
    layer = nn.Linear(features.shape[1], classes)
    layer.weight.copy_(solution.T)
    layer.bias.copy_(label_mean - feature_mean @ solution)
    return layer
