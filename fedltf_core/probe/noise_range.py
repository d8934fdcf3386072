"""Find the noise rates that a site's labels are compatible with, and one that is safe to act on.

A weak model and wrong labels both show as disagreement. So the logits' sharpness and the class mix
are refitted at each of many rates, and the rates that explain the labels about as well as the best
make the range. This is a profile likelihood interval.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedltf_core.arrays import rows_at_once
from fedltf_core.probe.noise import at_rate, class_mix, log_likelihood

NEXT_TO_NONE = 0.005  # A share that counts as 0, since the lowest rate that is fitted is not 0.

_RATES = (0.001, 0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.18, 0.22, 0.26, *np.arange(0.3, 0.91, 0.05))
_MOST_LABELS = 2000  # Beyond that, the range's width is the allowances below, and not chance.
_WITHIN_95_PERCENT = 1.92  # A fall in log-likelihood: half the chi-squared quantile.
# This share of the model's own expected errors can pass for wrong labels, as a softmax is too sure
# of itself. As many can hide some, as people err on the same images as the model.
_CONFUSED_SHARE = 0.5
# Thin evidence scores the labels at the lowest plausible rate, less this share of those errors.
_CAUTIOUS_SHARE = 0.12
_MOST_SUPPORT = 4.0
_AMPLE_EVIDENCE = 4.0  # A log-likelihood ratio against clean labels that halves the caution.
CAUTION_STOPS_AT = 0.01  # So that a blatant error is flagged even where no noise is shown.
_BETTER_THAN_BLIND = 4.0  # In standard deviations under shuffled labels.
_BLIND_SCALE = 0.1  # Too small to flag any label.
# The prior on the logits' size is centred on the probe's. It narrows once other sites have so many
# labels.
_SCALE_SPREAD, _SCALE_LABELS = 2.0, 100
_BIAS_SPREAD = 0.3  # Of the prior on a class's log share, once the labels' mix is made steeper.
# Margins without clusters are half-normal, with mean² / variance = 1.75. Each unit above that
# vouches for 1.5 in the logit of a typical margin, up to 4.
_UNCLUSTERED, _LOGIT_PER_SEPARATION, _MOST_VOUCHED = 1.75, 1.5, 4.0


@dataclass(frozen=True)
class NoiseRange:
    """The model to score labels by, and the lowest and highest plausible share of wrong labels.

    Attributes:
        logits: With the site's mix, shape (images, classes).
    """

    logits: Tensor
    transition_matrix: Tensor
    low: float
    high: float


def noise_range(
    logits: Tensor, votes: Tensor, pattern: Tensor, *, weight: float = 1, other_labels: int = 0
) -> NoiseRange:
    """Keep a T's `pattern` of mistakes, but no more of its noise than the labels bear out.

    Args:
        logits: From out of fold and without any mix, shape (images, classes).
        votes: Shape (images, raters). Every image has at least one.
        weight: What an image counts for, if some were labelled together.
        other_labels: How many labels at other sites have helped to set the logits' scale.
    """
    spread = _SCALE_SPREAD * (_SCALE_LABELS / (_SCALE_LABELS + other_labels)) ** 0.5
    profile = _Profile.of(logits, votes, pattern, weight, spread)
    rates = np.arange(0, profile.rates[-1] + 1e-6, 0.001)
    fall, wrong, errors = (
        np.interp(rates, profile.rates, values)
        for values in (profile.log_likelihood.max() - profile.log_likelihood, *profile.shares.T)
    )
    plausible, least = fall <= _WITHIN_95_PERCENT, wrong - _CONFUSED_SHARE * errors - NEXT_TO_NONE
    low, high = least[plausible].min(), (wrong + _CONFUSED_SHARE * errors)[plausible].max()

    best = np.average(rates, weights=np.exp(-fall))
    # Where other sites' labels have set the scale and the pattern, there is less need for caution.
    fall = fall * min(1 + other_labels / len(votes), _MOST_SUPPORT)
    cautious = (rates - _CAUTIOUS_SHARE * errors)[fall <= _WITHIN_95_PERCENT].min()
    cautious = max(cautious, min(best, CAUTION_STOPS_AT))
    # The log-likelihood ratio against the best rate that clean labels could give.
    evidence = fall[least <= max(0, least[0])].min()
    rate = cautious + (best - cautious) * evidence**2 / (evidence**2 + _AMPLE_EVIDENCE**2)
    if _agreement(profile.scores, votes[:, 0]) * weight**0.5 < _BETTER_THAN_BLIND:
        # The logits may well form clusters, but not by class. They only serve to rank the labels.
        low, model = 0, profile.model_at(NEXT_TO_NONE, scale=_BLIND_SCALE)
    else:
        model = profile.model_at(float(rate))
    return NoiseRange(*model, max(float(low), 0.0), min(float(high), 1.0))


def maximise_posterior(
    log_likelihood: Callable[[], Iterable[Tensor]], unknowns: Sequence[Tensor]
) -> None:
    """Move the unknowns, in place, to their likeliest values under a standard normal prior.

    `log_likelihood` yields terms that add up to it. Only one term's graph is held at a time.
    """
    optimiser = torch.optim.LBFGS(
        [each.requires_grad_() for each in unknowns],
        max_iter=60,
        tolerance_change=1e-4,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = torch.stack([each.square().sum() for each in unknowns]).sum() / 2
        for term in log_likelihood():
            total = total - term
            total.backward()
            total = total.detach()
        return total

    optimiser.step(loss)
    for each in unknowns:
        each.requires_grad_(False)


@dataclass(frozen=True)
class _Profile:
    """The best scale and biases for the logits, at each noise rate.

    Attributes:
        scores: The logits at unit size, shape (images, classes).
        pattern: The transition matrix that is brought to each rate.
        mix: The share of each label, shape (classes,).
        rates: Shape (rates,), as are `log_likelihood` and `scales`.
        biases: Shape (rates, classes).
        shares: Of the labels that are wrong, and of the model's predictions; shape (rates, 2).
    """

    scores: Tensor
    pattern: Tensor
    mix: Tensor
    rates: NDArray[np.float32]
    log_likelihood: NDArray[np.float32]
    scales: NDArray[np.float32]
    biases: NDArray[np.float32]
    shares: NDArray[np.float32]

    @classmethod
    def of(
        cls, logits: Tensor, votes: Tensor, pattern: Tensor, weight: float, spread: float
    ) -> Self:
        classes, scores = logits.shape[1], logits - logits.mean(dim=1, keepdim=True)
        scores /= (usual_scale := max(float(scores.square().mean().sqrt()), 1e-6))
        mix, least_scale = class_mix(votes[:, 0].bincount(minlength=classes)), _least_scale(scores)
        # Drawn, not strided: a site's images may be in the order of their labels, or take turns.
        rows = torch.randperm(len(votes), generator=torch.Generator().manual_seed(0))[:_MOST_LABELS]
        # The fit's shapes are (rates, classes, images), since a short last axis is slow.
        known, votes = scores[rows].T.contiguous(), votes[rows]
        weight = min(1.0, weight * len(scores) / len(rows))
        rates = torch.tensor([rate for rate in _RATES if rate <= 1 - 1 / classes + 1e-6]).float()

        def fitted(some_rates: Tensor) -> tuple[Tensor, ...]:
            matrices = at_rate(pattern, mix, some_rates[:, None, None])
            evidence = log_likelihood(matrices, votes).mT.contiguous()
            unknowns = [torch.zeros(len(some_rates), width, 1) for width in (1, 1, classes)]
            scale, steepness, bias = unknowns

            def scales() -> Tensor:
                above = spread * scale + max(usual_scale - least_scale, 0.1)
                return above.abs() + least_scale

            def biases() -> Tensor:
                return (1 + steepness) * mix.log()[:, None] + _BIAS_SPREAD * bias

            def log_probs() -> Tensor:
                return torch.addcmul(biases(), scales(), known).log_softmax(dim=1)

            def fit() -> Tensor:
                return weight * (log_probs() + evidence).logsumexp(dim=1).sum(dim=1)

            maximise_posterior(lambda: [fit().sum()], unknowns)
            prior = torch.cat(unknowns, dim=1).square().sum(dim=(1, 2)) / 2
            right = (log_probs() + evidence).softmax(dim=1)[:, votes[:, 0], torch.arange(len(rows))]
            shares = 1 - torch.stack([right, log_probs().amax(dim=1).exp()], dim=2).mean(dim=1)
            return fit() - prior, scales().flatten(), biases()[:, :, 0], shares

        # No rate's fit depends on another's, so with many classes a few are made at a time.
        at_once = rows_at_once(len(rates), classes, per_class=max(len(rows), classes))
        parts = zip(*map(fitted, rates.split(at_once)), strict=True)
        return cls(scores, pattern, mix, rates.numpy(), *(torch.cat(x).numpy() for x in parts))

    def model_at(self, rate: float, scale: float | None = None) -> tuple[Tensor, Tensor]:
        """Return the logits and T."""
        rate = max(rate, _RATES[0])
        biases = torch.tensor([float(np.interp(rate, self.rates, each)) for each in self.biases.T])
        scale = scale or float(np.interp(rate, self.rates, self.scales))
        return (scale * self.scores).add_(biases), at_rate(
            self.pattern, self.mix, torch.tensor(rate)
        )


def _agreement(scores: Tensor, labels: Tensor) -> float:
    """Return the z-score of the labels' summed scores, against those labels shuffled."""
    shares = labels.bincount(minlength=scores.shape[1]) / len(labels)
    centred = scores - scores.mean(dim=0)
    centred -= (centred @ shares)[:, None]
    total = centred.gather(1, labels[:, None]).sum()
    return float(total / (centred.square_() @ shares).sum().sqrt().clamp_min(1e-6))


def _least_scale(scores: Tensor) -> float:
    """Return how sharp the scores must be, going by how far apart their clusters stand.

    If all images are equally clear, the labels cannot tell noise from a model that is never sure.
    The gaps between the clusters can, and they need no labels.
    """
    top, ranked = scores.topk(2)
    margins, members = (
        top[:, 0] - top[:, 1],
        torch.zeros(scores.shape).scatter_(1, ranked[:, :1], 1),
    )
    means = members @ (margins @ members / members.sum(dim=0).clamp_min(1))
    freedom = max(1, len(scores) - int(members.any(dim=0).sum()))
    mean, variance = float(margins.mean()), float((margins - means).square().sum()) / freedom
    surely = max(0, 1 - 2 / len(scores) ** 0.5)  # Two standard errors less.
    separation = max((surely * mean) ** 2 / max(variance, 1e-12) - _UNCLUSTERED, 0)
    return float(min(_LOGIT_PER_SEPARATION * separation, _MOST_VOUCHED) / max(mean, 1e-6))
