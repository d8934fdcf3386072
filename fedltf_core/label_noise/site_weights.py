"""Weigh the sites by how much their labels tell about the classes."""

from collections.abc import Mapping

import torch

from fedltf_core.label_noise.transition_matrix import LEAST_SIGNAL, label_signal

_LEAST_WEIGHT, _ALIKE_ABOVE = 0.1, 0.5


def site_weights(counts: Mapping[str, tuple[float, float]], classes: int) -> dict[str, float]:
    """Return each site's squared label signal, as a share of the best site's.

    Each site's share of right labels is first shrunk towards the pooled one, by as much as the
    sites' differences could be chance.

    Args:
        counts: By site, its estimated number of right labels, and its number of labels.

    Returns:
        Weights from 0.1 to 1 by site, or nothing if the sites are much alike.
    """
    if len(counts) < 2:
        return {}
    right, images = torch.tensor(list(counts.values()), dtype=torch.float64).T
    pooled = right.sum() / images.sum().clamp_min(1e-9)
    within = (pooled * (1 - pooled) + 1e-9) / images.clamp_min(1e-9)  # Binomial variances.
    offsets = right / images.clamp_min(1e-9) - pooled
    between = ((images * (offsets.square() - within)).sum() / images.sum().clamp_min(1e-9)).relu()
    rates = pooled + offsets * between / (between + within)
    signals = torch.tensor([max(label_signal(x, classes), LEAST_SIGNAL) for x in rates.tolist()])
    weights = (signals / signals.max()).square().clamp_min(_LEAST_WEIGHT)
    return {} if weights.min() > _ALIKE_ABOVE else dict(zip(counts, weights.tolist(), strict=True))
