"""Ridge regression from features to one-hot labels, solved from sums that sites can add up."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedltf_core.chunks import rows_at_once

# In units of the centred features' mean square length. Clean labels want the low end.
STRENGTHS = tuple(10 ** (exponent / 4) for exponent in range(-8, 9))
_ROWS_AT_ONCE = 4096
_AGREEMENT_SCALE = 4.0


@dataclass(frozen=True)
class RidgeSums:
    """The sufficient statistics of features X and one-hot labels Y. They add up over sites.

    Attributes:
        products: The upper triangle of XᵀX, row by row, shape (features * (features + 1) / 2,).
        by_label: XᵀY, shape (features, classes).
        labels: The count of each label, shape (classes,).
    """

    products: NDArray[np.float64]
    by_label: NDArray[np.float64]
    labels: NDArray[np.float64]

    @staticmethod
    def shapes(features: int, classes: int) -> dict[str, tuple[int, ...]]:
        products = (features * (features + 1) // 2,)
        return {"products": products, "by_label": (features, classes), "labels": (classes,)}

    @classmethod
    def of(
        cls, features: Tensor, labels: Tensor, classes: int, weights: Tensor | None = None
    ) -> Self:
        """Sum up features of shape (images, features) and labels of shape (images,).

        With `weights`, shape (images,), each image counts that many times in every sum.
        """
        width = features.shape[1]
        mean = features.sum(dim=0) / max(1, len(features))
        products, by_label = features.new_zeros(width, width), features.new_zeros(width, classes)
        # Centred, so that float32 keeps the variation of features that are far from zero.
        for rows in _chunks(len(labels)):
            centred = features[rows] - mean
            weighted = centred if weights is None else weights[rows, None] * centred
            products.addmm_(weighted.T, centred)
            by_label.addmm_(weighted.T, one_hot(labels[rows], classes).to(centred.dtype))
        counts = labels.cpu().bincount(None if weights is None else weights.cpu().double(), classes)
        mean, products, by_label, counts = (
            each.cpu().double() for each in (mean, products, by_label, counts)
        )
        left_over = by_label.sum(dim=1)  # What the weights, or rounding the mean, left uncentred.
        products.addr_(mean, float(counts.sum()) * mean + left_over).addr_(left_over, mean)
        return cls(
            products.numpy()[_upper(width)], by_label.addr_(mean, counts).numpy(), counts.numpy()
        )

    def as_statistics(self) -> Mapping[str, NDArray[Any]]:
        return vars(self)


class RidgeFit(nn.Module):
    """The solution for every strength at once, along the principal axes of the features.

    Features are centred, and measured in units of their root mean square length.

    Attributes:
        axes: The scatter matrix's eigenvectors as columns, shape (features, features).
        spectrum: Its eigenvalues, shape (features,).
        targets: The centred XᵀY along those axes, shape (features, classes).
        feature_mean: Shape (features,).
        label_mean: Shape (classes,).
        images: The summed weight of the images, shape ().
    """

    axes: Tensor
    spectrum: Tensor
    targets: Tensor
    feature_mean: Tensor
    label_mean: Tensor
    images: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("axes", torch.zeros(features, features))
        self.register_buffer("spectrum", torch.zeros(features))
        self.register_buffer("targets", torch.zeros(features, classes))
        self.register_buffer("feature_mean", torch.zeros(features))
        self.register_buffer("label_mean", torch.zeros(classes))
        self.register_buffer("images", torch.zeros(()))

    def solve(self, sums: RidgeSums) -> None:
        """Take in the federation's sums. Without any image, every score is zero."""
        by_label, labels = torch.from_numpy(sums.by_label), torch.from_numpy(sums.labels)
        images = max(float(labels.sum()), 1e-9)
        mean, upper = by_label.sum(dim=1) / images, np.zeros((len(by_label),) * 2)
        upper[_upper(len(mean))] = sums.products
        scatter = torch.from_numpy(upper).addr_(mean, mean, alpha=-images)
        spectrum, axes = torch.linalg.eigh(scatter, UPLO="U")
        unit = max(float(spectrum.sum()) / images, 1e-9 * float(mean @ mean), 1e-12)
        self.axes.copy_(axes / math.sqrt(unit))
        self.spectrum.copy_(spectrum.clamp_min(0) / unit)
        self.targets.copy_(axes.T @ (by_label - mean.outer(labels)) / math.sqrt(unit))
        self.feature_mean.copy_(mean)
        self.label_mean.copy_(labels / images)
        self.images.fill_(images)

    @torch.no_grad()
    def write_layer(self, layer: nn.Linear, strength: float) -> None:
        """Put the solution for one regularisation strength into a linear layer."""
        weights = self.axes @ (self.targets / (self.spectrum + strength)[:, None])
        layer.weight.copy_(weights.T)
        layer.bias.copy_(self.label_mean - self.feature_mean @ weights)

    def cross_validate(
        self,
        features: Tensor,
        labels: Tensor,
        strengths: Tensor,
        *,
        weight: float,
        image_weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Score each strength by leave-one-out cross-validation, which needs no second fit.

        Args:
            features: One site's, shape (images, features).
            labels: Shape (images,).
            strengths: Shape (strengths,).
            weight: The one that these images had in the sums; 0 if they were not in them.
            image_weights: A further factor on each, shape (images,). The agreement has it too.

        Returns:
            Each image's leverage, shape (images, strengths), and the summed agreement of the
            held-out scores with the labels, shape (strengths,).
        """
        leverages, agreement = [], torch.zeros_like(strengths)
        factors = features.new_ones(labels.shape) if image_weights is None else image_weights
        weights = weight * factors
        for rows, leverage, scores in self.held_out_scores(features, labels, strengths, weights):
            leverages.append(leverage)
            agreement += _soft_agreement(scores, labels[rows]).mul_(factors[rows, None]).sum(dim=0)
        return torch.cat(leverages), agreement

    def held_out_scores(
        self, features: Tensor, labels: Tensor, strengths: Tensor, weights: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Leave each image out in turn, a chunk of rows at a time.

        `weights` are those that the images had in the sums, shape (images,).

        Yields:
            The rows, their leverages (rows, strengths) and their scores (rows, strengths, classes).
        """
        shrinking = 1 / (self.spectrum[:, None] + strengths)
        solutions = (shrinking[:, :, None] * self.targets[:, None]).flatten(1)
        at_once = rows_at_once(_ROWS_AT_ONCE, len(self.label_mean), per_class=len(strengths))
        for rows in _chunks(len(labels), at_once):
            along = (features[rows] - self.feature_mean) @ self.axes
            leverage = weights[rows, None] * ((along * along) @ shrinking + 1 / self.images)
            scores = (along @ solutions).unflatten(1, (len(strengths), -1)) + self.label_mean
            yield rows, leverage, leave_one_out(scores, labels[rows, None], leverage)


def leave_one_out(scores: Tensor, labels: Tensor, leverage: Tensor) -> Tensor:
    """Turn fitted scores into exactly those of a fit without that image: (s - hy) / (1 - h).

    `scores` has shape (..., classes); `labels` and the leverage h broadcast to (...).
    """
    leverage = leverage.clamp(0, 0.999)[..., None]
    held_out, places = scores.clone(), labels[..., None].expand(*scores.shape[:-1], 1)
    held_out.scatter_(-1, places, scores.gather(-1, places) - leverage)
    return held_out.div_(1 - leverage)


def _soft_agreement(scores: Tensor, labels: Tensor) -> Tensor:
    """Count agreement smoothly. Squared error would favour timid scores, not right ones."""
    centred = scores - scores.mean(dim=2, keepdim=True)
    centred /= centred.square().mean(dim=2, keepdim=True).sqrt().clamp_min(1e-12)
    rows = torch.arange(len(labels), device=labels.device)
    return (_AGREEMENT_SCALE * centred).softmax(dim=2)[rows, :, labels]


def _chunks(images: int, size: int = _ROWS_AT_ONCE) -> list[slice]:
    """Cut the rows into pieces. Without any image there is one piece, which is empty."""
    return [slice(row, row + size) for row in range(0, max(images, 1), size)]


def _upper(width: int) -> NDArray[np.bool_]:
    return ~np.tri(width, k=-1, dtype=bool)
