"""Learn T[c, y], the chance that an image of class c is given the label y, from a probe's scores.

The images that the probe is surest of stand in for their class, so their labels show the noise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from numpy.typing import NDArray
from torch import Tensor

SHARPNESSES = tuple(10 ** (exponent / 12) for exponent in range(25))
_PRIOR_IMAGES = (3, 10, 30, 100, 300, 1e3, 3e3, 1e4, 1e5)
_USUAL_RATE, _USUAL_RATE_IMAGES = 0.1, 5
_DAMPING = 0.05
_LEAST_GAIN = 0.05
_FOUND_ABOVE = 0.25  # Predictions of a class for each label of it.
_LEAST_WEIGHT, _ALIKE_ABOVE = 0.1, 0.5


@dataclass(frozen=True)
class Tally:
    """By predicted class: its images' votes for each label, their squares, and their number."""

    votes: Tensor
    squares: Tensor
    predicted: Tensor

    @staticmethod
    def shapes(classes: int) -> dict[str, tuple[int, ...]]:
        return {"votes": (classes, classes), "squares": (classes,), "predicted": (classes,)}

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, *, min_images: int = 1) -> Self:
        """An image's vote is its squared margin.

        The cells of a row that rest on too few images are pooled, and the pool is shared out among
        them as the labels are. If the pool has too few as well, its images are left out.
        """
        classes, (top, ranked) = scores.shape[1], scores.double().topk(2)
        vote, predicted = (top[:, 0] - top[:, 1]).square(), ranked[:, 0]
        cells = predicted * classes + labels
        small = cells.bincount(minlength=classes**2) < min_images
        pooled = predicted[small[cells]].bincount(minlength=classes)
        told = ~small[cells] | (pooled[predicted] >= min_images)

        def summed(places: Tensor, values: Tensor, length: int) -> Tensor:
            return values.new_zeros(length).index_add_(0, places[told], values[told])

        votes, small = summed(cells, vote, classes**2).view(classes, -1), small.view(classes, -1)
        shares = small * labels.bincount(minlength=classes).double()
        shares /= shares.sum(dim=1, keepdim=True).clamp_min(1)
        votes = torch.where(small, (votes * small).sum(dim=1, keepdim=True) * shares, votes)
        squares, images = (summed(predicted, x, classes) for x in (vote**2, torch.ones_like(vote)))
        return cls(votes, squares, images)

    @classmethod
    def from_statistics(cls, statistics: Mapping[str, NDArray[Any]], weight: float = 1) -> Self:
        votes, squares, predicted = (
            torch.tensor(statistics[n]).clamp_min(0) for n in cls.shapes(0)
        )
        return cls(weight * votes, weight**2 * squares, weight * predicted)

    def as_statistics(self) -> dict[str, NDArray[Any]]:
        return {name: values.numpy() for name, values in vars(self).items()}

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + vars(other)[name] for name, ours in vars(self).items()))

    @property
    def counts(self) -> Tensor:
        """The votes, scaled to the number of equal votes that would be as certain."""
        total = self.votes.sum(dim=1)
        images = torch.minimum(total.square() / self.squares.clamp_min(1e-200), self.predicted)
        return self.votes * (images / total.clamp_min(1e-200))[:, None]


def uniform_transition_matrix(label_counts: Tensor) -> Tensor:
    """Return noise without a pattern: mistakes fall on a class as often as labels do."""
    identity = torch.eye(len(label_counts), dtype=torch.float64)
    elsewhere = (label_counts + 0.5) * (1 - identity)
    return identity.lerp(elsewhere / elsewhere.sum(dim=1, keepdim=True), _USUAL_RATE)


def shrink_to_prior(counts: Tensor, towards: Tensor) -> Tensor:
    """Estimate a confusion whose prior has the pattern of `towards`, at the counts' own rate.

    The prior weighs as many images as makes the counts likeliest: a great many if they differ
    from it only by chance.
    """
    prior = _at_rate_of(counts, towards)

    def evidence(images: float) -> float:
        pseudo = images * prior
        cells = (pseudo + counts).lgamma() - pseudo.lgamma()
        rows = (pseudo + counts).sum(dim=1).lgamma() - pseudo.sum(dim=1).lgamma()
        return float(cells.sum() - rows.sum())

    blended = counts + max(_PRIOR_IMAGES, key=evidence) * prior
    return blended / blended.sum(dim=1, keepdim=True)


def _at_rate_of(counts: Tensor, pattern: Tensor) -> Tensor:
    """Multiply every class's odds of a mistake by one factor, to expect as many as were counted."""
    identity = torch.eye(len(counts), dtype=torch.float64)
    mistakes = pattern.clamp_min(1e-9) * (1 - identity)
    rates = mistakes.sum(dim=1).clamp(max=1 - 1e-6)
    images = counts.sum(dim=1) + _USUAL_RATE_IMAGES / len(counts)
    counted = counts.sum() - counts.trace() + _USUAL_RATE_IMAGES * rates.mean()
    candidates = (rates.logit() + torch.linspace(-10, 10, 1001)[:, None]).sigmoid()
    fitted = candidates[(candidates @ images - counted).abs().argmin()]
    return identity.lerp(mistakes / mistakes.sum(dim=1, keepdim=True), fitted[:, None])


def rare_classes(predicted: Tensor, label_counts: Tensor) -> Tensor:
    """Say which classes the probe hardly ever predicts, as happens to rare ones."""
    return predicted <= _FOUND_ABOVE * label_counts


def cap_rare_class_noise(confusion: Tensor, unfound: Tensor, *, shares: Tensor) -> Tensor:
    """Doubt the labels of a class that the probe cannot find no more than the average label.

    Otherwise all its images would pass for mislabelled ones of other classes, and it would be lost.
    `shares` are those of the given labels.
    """
    mistakes = confusion * (1 - torch.eye(len(shares)))
    arriving = shares @ mistakes
    allowed = (arriving.sum() * shares / arriving.clamp_min(1e-200)).clamp(max=1)
    mistakes = mistakes * torch.where(unfound, allowed, 1).clamp_min(1e-6)
    return mistakes + (1 - mistakes.sum(dim=1)).diag()


def floor_rare_class_probs(unfound: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    """Give a class that the probe cannot find at least its share of the labels in every image."""
    shares = labels.bincount(minlength=logits.shape[1]) / max(1, len(labels))
    return torch.maximum(logits.log_softmax(dim=1), (shares * unfound).log())


def rare_class_logit_adjustment(unfound: Tensor, labels: Tensor) -> Tensor:
    """Return what training adds to the logits, so that it learns such a class as if it were common.

    This is the logit adjustment of Menon et al. (2021).
    """
    shares = labels.bincount(minlength=len(unfound)).clamp_min(1) / max(1, len(labels))
    return (len(unfound) * shares).log().clamp(max=0) * unfound


def site_transition_matrix(
    scores: Tensor, labels: Tensor, *, towards: Tensor, unfound: Tensor
) -> Tensor:
    """Estimate one site's confusion from all its images."""
    estimate = shrink_to_prior(Tally.of(scores, labels).counts, towards.double())
    shares = labels.bincount(minlength=len(estimate)).double() / max(1, len(labels))
    return cap_rare_class_noise(estimate, unfound, shares=shares).float()


def correction(confusion: Tensor) -> Tensor:
    """Return the matrix that turns scores for given labels into scores for classes.

    It is the inverse, damped: two classes that are swapped half the time would make that wild.
    """
    gain = max(_gain(float(confusion.trace()) / len(confusion), len(confusion)), _LEAST_GAIN)
    scaled, damping = confusion / gain, _DAMPING * torch.eye(len(confusion))
    inverse: Tensor = torch.linalg.solve(scaled.T @ scaled + damping, scaled.T + damping)
    return inverse / gain


def posterior(logits: Tensor, labels: Tensor, confusion: Tensor) -> Tensor:
    """Return each image's chances of each class, given its label where it has one."""
    evidence = torch.where((labels >= 0)[:, None], confusion.T[labels.clamp_min(0)].log(), 0)
    return (logits + evidence).softmax(dim=1)


def site_weights(tallies: Mapping[str, tuple[float, float]], classes: int) -> dict[str, float]:
    """Weigh sites by how much their labels tell, from their counts of right labels and of all.

    Return nothing if they are much alike, or differ only by chance.
    """
    if len(tallies) < 2:
        return {}
    right, images = torch.tensor(list(tallies.values()), dtype=torch.float64).T
    pooled = right.sum() / images.sum().clamp_min(1e-9)
    chance = (pooled * (1 - pooled) + 1e-9) / images.clamp_min(1e-9)
    offsets = right / images.clamp_min(1e-9) - pooled
    between = ((images * (offsets.square() - chance)).sum() / images.sum().clamp_min(1e-9)).relu()
    rates = pooled + offsets * between / (between + chance)
    gains = torch.tensor([max(_gain(rate, classes), _LEAST_GAIN) for rate in rates.tolist()])
    weights = (gains / gains.max()).square().clamp_min(_LEAST_WEIGHT)
    return {} if weights.min() > _ALIKE_ABOVE else dict(zip(tallies, weights.tolist(), strict=True))


def _gain(right: float, classes: int) -> float:
    """Return how much of the class a label keeps: 1 if it is always right, 0 if it is random."""
    return (right * classes - 1) / (classes - 1)
