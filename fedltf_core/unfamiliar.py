"""Tell images that are unlike the training images, by the Mahalanobis distance of their features.

Only a few principal axes are kept, and the variance that they leave in each feature. The whole
covariance would tell whether an image was trained on, and nobody ever computes it here: the axes
come from subspace iteration, with one sum over the sites for each step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedltf_core.metrics import run_means
from fedltf_core.probe.labels import FOLDS
from fedltf_core.probe.site import Sums

# Takes the name of a task, what every site is sent, and the shapes of the sums.
Ask = Callable[[str, Sums, Mapping[str, tuple[int, ...]]], Sums]

_MOST_AXES, _SPARE_AXES, _STEPS = 16, 8, 3
# Axes that rest on few things give those away. Beyond the first groups, so many earn one each.
_FIRST_GROUPS, _GROUPS_PER_AXIS = 80, 12
_FEWEST_IMAGES = 30
_EDGES = torch.linspace(-2, 4, 301).exp()  # Familiar images lie near 1.
# The shares of familiar images that may lose their label: of all, and of any class or site.
_LOST, _LOST_IN_A_PART = 0.015, 0.045
_MOST_WIDENING = 1.5  # Or one stray image at a small site would let every other through.
_FEW_IMAGES = 10
_SHRINKAGE = 0.8  # Towards the mean variance, or a feature that is rarely on would rule.
_LEAST_VARIANCE = 1e-9


@dataclass(frozen=True)
class Axes:
    """Where the training images' features lie.

    Attributes:
        mean: Shape (features,).
        directions: Shape (features, axes).
        variances: Along each axis, and then of what is left; shape (axes + features,).
        limits: For each class, the distance from which an image that is taken for it is
            unfamiliar; shape (classes,).
        unit_length: Whether the features are first brought to length 1; shape ().
    """

    mean: Tensor
    directions: Tensor
    variances: Tensor
    limits: Tensor
    unit_length: Tensor

    def distances(self, features: Tensor) -> Tensor:
        """Return the squared distance for each feature, shape (images,)."""
        centred = _scaled(features, self.unit_length) - self.mean
        along = centred @ self.directions
        parts = torch.cat([along, centred.sub_(along @ self.directions.T)], dim=1)
        return parts.square_() @ (1 / self.variances) / len(self.mean)

    def are_unfamiliar(self, features: Tensor, predicted: Tensor) -> Tensor:
        return ~(self.distances(features) <= self.limits[predicted])


@torch.no_grad()
def fit_axes(ask: Ask, features: int, classes: int, *, unit_length: bool) -> Axes | None:
    """Fit axes without each fold, which set the limit, and on all. None for too few images.

    A pretrained backbone needs `unit_length`: it gives foreign images short features, which would
    lie near the mean. With wavelets the length is most of what tells them.
    """
    scaling = {"unit_length": torch.full((FOLDS + 1,), unit_length)}
    models, width = FOLDS + 1, min(_MOST_AXES + _SPARE_AXES, features)
    shapes = {
        "images": (models,),
        "groups": (),
        "sums": (models, 2, features),
        "products": (models, features, width),
    }
    start = torch.randn(features, width, generator=torch.Generator().manual_seed(0))
    spread = start.double().expand(models, -1, -1)
    for _ in range(_STEPS):
        basis = torch.linalg.qr(spread).Q
        if not (sums := ask("spread", {"basis": basis.float(), **scaling}, shapes)):
            return None
        if (images := sums["images"]).min() < _FEWEST_IMAGES:
            return None
        means, squares = (sums["sums"] / images[:, None, None]).unbind(dim=1)
        spread = sums["products"] / images[:, None, None]
        spread -= means[:, :, None] * (means[:, None] @ basis)
    earned = max(0, int(sums["groups"]) - _FIRST_GROUPS) // _GROUPS_PER_AXIS
    count = min(_MOST_AXES, earned, width - 1)
    variances, turns = (x.flip(-1)[..., :count] for x in torch.linalg.eigh(basis.mT @ spread))
    directions = basis @ turns
    rest = (squares - means**2 - (directions**2 * variances[:, None]).sum(dim=2)).clamp_min(0)
    rest = rest.lerp(rest.mean(dim=1, keepdim=True), _SHRINKAGE)
    fits = {
        **scaling,
        "mean": means.float(),
        "directions": directions.float(),
        "variances": torch.cat([variances, rest], dim=1).clamp_min(_LEAST_VARIANCE).float(),
    }
    bins = len(_EDGES)
    counts = ask("distances", fits, {"by_class": (classes + 1, bins), "by_site": (bins,)})
    if not counts or counts["by_class"].sum() < _FEWEST_IMAGES:
        return None
    return replace(_model(fits, FOLDS), limits=_limits(counts))


def spread_sums(features: Tensor, folds: Tensor, groups: Tensor, sent: Sums) -> Sums:
    """Sum up the features, their squares and their products with a basis, without each fold."""
    basis, unit_length = sent["basis"], sent["unit_length"][0]
    images, sums = torch.zeros(len(basis)), torch.zeros(len(basis), 2, basis.shape[1])
    products = torch.zeros_like(basis)
    for fold in folds.unique().tolist():
        own, others = (
            _scaled(features[folds == fold], unit_length),
            torch.arange(len(basis)) != fold,
        )
        images[others] += len(own)
        sums[others] += torch.stack([own.sum(dim=0), own.square().sum(dim=0)])
        products[others] += own.T @ (own @ basis[others])
    count = torch.tensor(len(groups.unique()))
    return {"images": images, "groups": count, "sums": sums, "products": products}


def distance_counts(
    features: Tensor, folds: Tensor, labels: Tensor, fits: Sums, *, classes: int, min_images: int
) -> Sums:
    """Count images by their distance out of fold, and mark the limit that this site needs.

    There is a row for each class. The held-out images have the last, since a fine-tuned backbone
    draws its training images closer together.
    """
    distances, counts = torch.zeros(len(folds)), torch.zeros(classes + 1, len(_EDGES))
    labels = labels.where(folds < FOLDS, classes)
    for fold in folds.unique().tolist():
        distances[folds == fold] = _model(fits, fold).distances(features[folds == fold])
    for label in labels.unique().tolist():
        own = distances[labels == label].nan_to_num(_EDGES[-1].item()).sort().values.numpy()
        if len(own) >= min_images:
            bins = np.digitize(run_means(own, min_images), _EDGES[:-1])
            counts[label] = torch.tensor(np.bincount(bins, minlength=len(_EDGES)))
    # Not its shares in each bin: beside the counts, their sum would give each site's away.
    own_limit = one_hot(_edge(counts.sum(dim=0), _LOST_IN_A_PART), len(_EDGES))
    return {"by_class": counts, "by_site": own_limit * counts.any()}


def _scaled(features: Tensor, unit_length: Tensor) -> Tensor:
    return normalize(features.float()) if unit_length else features.float()


def _model(fits: Sums, number: int) -> Axes:
    return Axes(**{name: x[number] for name, x in fits.items()}, limits=torch.zeros(0))


def _limits(counts: Sums) -> Tensor:
    """Return, for each class, the least distance beyond which few familiar images lie."""
    rows = counts["by_class"]
    usual, of_rows = _EDGES[_edge(rows.sum(dim=0), _LOST)], _EDGES[_edge(rows, _LOST_IN_A_PART)]
    of_parts = torch.cat([_EDGES[counts["by_site"] > 0.5], of_rows[-1:]]).max()
    # A few images say little of how far a class's others lie, and none say nothing.
    of_classes = of_rows[:-1] * (1 + (_FEW_IMAGES / rows[:-1].sum(dim=1)) ** 2).float()
    return of_classes.clamp_min(of_parts.clamp(usual, _MOST_WIDENING * usual))


def _edge(counts: Tensor, share: float) -> Tensor:
    """Return the first bin beyond which at most that share lies. Bins are on the last axis."""
    sizes = counts.sum(dim=-1, keepdim=True)
    return (sizes - counts.cumsum(dim=-1) > share * sizes + 1e-6).sum(dim=-1)
