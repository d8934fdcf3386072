"""Ridge regression from features to one-hot labels, solved from sums that sites can add up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import one_hot

# In units of the centred features' mean square length. Clean labels want the low end.
STRENGTHS = tuple(10 ** (exponent / 4) for exponent in range(-8, 9))
_ROWS_AT_ONCE = 4096
_VOTE_SHARPNESS = 4.0


@dataclass(frozen=True)
class Sums:
    """XᵀX (its upper triangle, row by row), XᵀY, and the count of each label."""

    products: NDArray[np.float64]
    by_label: NDArray[np.float64]
    labels: NDArray[np.float64]

    @staticmethod
    def shapes(features: int, classes: int) -> dict[str, tuple[int, ...]]:
        products = (features * (features + 1) // 2,)
        return {"products": products, "by_label": (features, classes), "labels": (classes,)}

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        width = features.shape[1]
        mean = features.sum(dim=0) / max(1, len(features))
        products, by_label = features.new_zeros(width, width), features.new_zeros(width, classes)
        # Centred, so that float32 keeps the variation of features that are far from zero.
        for some, their in zip(*(x.split(_ROWS_AT_ONCE) for x in (features, labels)), strict=True):
            centred = some - mean
            products.addmm_(centred.T, centred)
            by_label.addmm_(centred.T, (their[:, None] == _numbers(classes, their)).to(some.dtype))
        counts = labels.bincount(minlength=classes).cpu().double()
        mean, products, by_label = (each.cpu().double() for each in (mean, products, by_label))
        left_over = by_label.sum(dim=1)  # What rounding the mean left in the centred features.
        products.addr_(mean, len(labels) * mean + left_over).addr_(left_over, mean)
        return cls(
            products.numpy()[_upper(width)], by_label.addr_(mean, counts).numpy(), counts.numpy()
        )

    def as_statistics(self) -> Mapping[str, NDArray[Any]]:
        return vars(self)


class RidgeFit(nn.Module):
    """The solution for every strength at once, along the principal axes of the features."""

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

    def solve(self, sums: Sums) -> None:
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
        weights = self.axes @ (self.targets / (self.spectrum + strength)[:, None])
        layer.weight.copy_(weights.T)
        layer.bias.copy_(self.label_mean - self.feature_mean @ weights)

    def trial(
        self, features: Tensor, labels: Tensor, strengths: Tensor, *, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Leave each image out in turn.

        `weight` is the one that the images had in the sums; 0 if they were not in them.
        Return each image's leverage at each strength, and each strength's summed agreement.
        """
        shrinking = 1 / (self.spectrum[:, None] + strengths)
        solutions = (shrinking[:, :, None] * self.targets[:, None]).flatten(1)
        leverages, agreement = [], torch.zeros_like(strengths)
        for some, their in zip(*(x.split(_ROWS_AT_ONCE) for x in (features, labels)), strict=True):
            along = (some - self.feature_mean) @ self.axes
            leverages.append(weight * ((along * along) @ shrinking + 1 / self.images))
            scores = (along @ solutions).unflatten(1, (len(strengths), -1)) + self.label_mean
            held_out = left_out(scores, their[:, None], leverages[-1])
            agreement += _soft_agreement(held_out, their).sum(dim=0)
        return torch.cat(leverages), agreement


def left_out(scores: Tensor, labels: Tensor, leverage: Tensor) -> Tensor:
    """Turn fitted scores into exactly those of a fit without that image."""
    leverage = leverage.clamp(0, 0.999)[..., None]
    return (scores - leverage * one_hot(labels, scores.shape[-1])) / (1 - leverage)


def _soft_agreement(scores: Tensor, labels: Tensor) -> Tensor:
    """Count agreement smoothly. Squared error would favour timid scores, not right ones."""
    centred = scores - scores.mean(dim=2, keepdim=True)
    centred /= centred.square().mean(dim=2, keepdim=True).sqrt().clamp_min(1e-12)
    return (_VOTE_SHARPNESS * centred).softmax(dim=2)[_numbers(len(labels), labels), :, labels]


def _numbers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def _upper(width: int) -> NDArray[np.bool_]:
    return ~np.tri(width, k=-1, dtype=bool)
