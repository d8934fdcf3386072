"""Find the noise rates that a site's labels are compatible with, and one that is safe to act on.

A weak model and wrong labels both show as disagreement. So the noise model is refitted at each of
many rates, with the model's sharpness free to move, and the rates that explain the labels about as
well as the best make the range. This is a profile likelihood interval.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedltf_core.chunks import rows_at_once
from fedltf_core.label_noise.noise_model import NoiseModel, log_class_shares, maximise_posterior
from fedltf_core.label_noise.rare_classes import label_frequencies
from fedltf_core.label_noise.transition_matrix import at_noise_rates

_RATES = (0.001, 0.01, 0.02, 0.04, 0.07, 0.1, 0.14, 0.18, 0.22, 0.26, *np.arange(0.3, 0.91, 0.05))
_MOST_LABELS = 2000  # Beyond that, the range's width is the allowances below, and not chance.
_WITHIN_95_PERCENT = 1.92  # A fall in log-likelihood: half the chi-squared quantile.
# Shares of the model's own expected errors. The first can pass for wrong labels, as a softmax is
# too sure of itself. The second can hide some, as people err on the same images as the model.
_FALSE_NOISE, _HIDDEN_NOISE = 1 / 3, 1 / 2
# Thin evidence scores the labels at the lowest rate within this fall, less this share of errors.
_CAUTIOUS_FALL, _CAUTIOUS_SHARE = 1.0, 0.15
_AMPLE_EVIDENCE = 15.0  # A log-likelihood ratio against clean labels that halves the caution.
_CAUTION_STOPS_AT = 0.03  # So that a blatant error is flagged even where no noise is shown.
NEXT_TO_NONE = 0.005  # A share that counts as 0, since the lowest rate that is fitted is not 0.
# In standard deviations under shuffled labels. Leave-one-out scores stray about 1.4 of those.
_BETTER_THAN_BLIND = 4.0
_BLIND_SCALE = 0.1  # Too small to flag any label.
# The prior on the scale is centred on the model's. It narrows once other sites have so many labels.
_SCALE_SPREAD, _SCALE_LABELS = 1.0, 100
# Margins without clusters are half-normal, with mean² / variance = 1.75. Each unit above that
# vouches for 1.5 in the logit of a typical margin, up to 4.
_UNCLUSTERED, _LOGIT_PER_SEPARATION, _MOST_VOUCHED = 1.75, 1.5, 4.0


@dataclass(frozen=True)
class NoiseEstimate:
    """The model to score labels by, and the lowest and highest plausible share of wrong labels."""

    model: NoiseModel
    low: float
    high: float


def estimate_noise(model: NoiseModel, labels: Tensor, *, other_labels: int = 0) -> NoiseEstimate:
    """Keep a model's pattern of mistakes, but no more of its noise than the labels bear out.

    Args:
        labels: The given labels, shape (images,); negative where there is none.
        other_labels: How many labels at other sites have helped to set the logits' scale.
    """
    profile = _Profile.of(model, labels, other_labels)
    rates = np.arange(0, profile.rates[-1] + 1e-6, 0.001)
    fall, wrong, errors = (
        profile.at(rates, values)
        for values in (profile.log_likelihood.max() - profile.log_likelihood, *profile.shares.T)
    )
    plausible, least = fall <= _WITHIN_95_PERCENT, wrong - _FALSE_NOISE * errors - NEXT_TO_NONE
    low, high = least[plausible].min(), (wrong + _HIDDEN_NOISE * errors)[plausible].max()

    best = np.average(rates, weights=np.exp(-fall))
    cautious = (rates - _CAUTIOUS_SHARE * errors)[fall <= _CAUTIOUS_FALL].min()
    cautious = max(cautious, min(best, _CAUTION_STOPS_AT))
    # The log-likelihood ratio against the best rate that clean labels could give.
    evidence = fall[least <= max(0, least[0])].min()
    bold = max(best, float(1 - profile.mix @ model.transition_matrix.diag()))
    rate = cautious + (bold - cautious) * evidence**2 / (evidence**2 + _AMPLE_EVIDENCE**2)
    if _agreement(profile.scores[labels >= 0], labels[labels >= 0]) < _BETTER_THAN_BLIND:
        # The scores may well form clusters, but not by class. They only serve to rank the labels.
        low, model = 0, profile.model_at(NEXT_TO_NONE, scale=_BLIND_SCALE)
    else:
        model = profile.model_at(rate)
    return NoiseEstimate(model, max(float(low), 0.0), min(float(high), 1.0))


def standardised(scores: Tensor) -> tuple[Tensor, float]:
    """Return scores (images, classes), centred both ways and at unit size, and that size before."""
    scores = scores - scores.mean(dim=0)
    scores = scores - scores.mean(dim=1, keepdim=True)
    size = max(float(scores.square().mean().sqrt()), 1e-6)
    return scores / size, size


@dataclass(frozen=True)
class _Profile:
    """The best scale and biases for the scores, at each noise rate.

    Attributes:
        scores: Standardised, shape (images, classes).
        pattern: The transition matrix that is brought to each rate.
        mix: The share of each true class, shape (classes,).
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
    def of(cls, model: NoiseModel, labels: Tensor, other_labels: int) -> Self:
        classes, rows = model.logits.shape[1], (labels >= 0).nonzero()[:, 0]
        mix = model.probs(labels)[rows].mean(dim=0)
        log_shares = log_class_shares(labels[rows].bincount(minlength=classes))
        scores, usual_scale = standardised(model.logits)
        least_scale = _least_scale(scores)
        # Drawn, not strided: a site's images may be in the order of their labels, or take turns.
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        # The fit's shapes are (rates, classes, images), since a short last axis is slow.
        known, given = scores[rows[:_MOST_LABELS]].T.contiguous(), labels[rows[:_MOST_LABELS]]
        rates = torch.tensor([rate for rate in _RATES if rate <= 1 - 1 / classes + 1e-6]).float()
        spread = _SCALE_SPREAD * (_SCALE_LABELS / (_SCALE_LABELS + other_labels)) ** 0.5

        def fitted(some_rates: Tensor) -> tuple[Tensor, ...]:
            label_probs = at_noise_rates(model.transition_matrix, mix, some_rates)[:, :, given]
            scale, bias = (torch.zeros(len(some_rates), width, 1) for width in (1, classes))

            def scales() -> Tensor:
                return torch.abs(spread * scale + max(usual_scale - least_scale, 0.1)) + least_scale

            def class_probs() -> Tensor:
                return torch.addcmul(log_shares[:, None] + bias, scales(), known).softmax(dim=1)

            def log_likelihood() -> Tensor:
                return (class_probs() * label_probs).sum(dim=1).clamp_min(1e-12).log().sum(dim=1)

            maximise_posterior(lambda: [log_likelihood().sum()], [scale, bias])
            prior = torch.cat([scale, bias], dim=1).square().sum(dim=(1, 2)) / 2
            joint = class_probs() * label_probs
            right = joint[:, given, torch.arange(len(given))] / joint.sum(dim=1).clamp_min(1e-30)
            shares = 1 - torch.stack([right, class_probs().amax(dim=1)], dim=2).mean(dim=1)
            return log_likelihood() - prior, scales().flatten(), log_shares + bias[:, :, 0], shares

        # No rate's fit depends on another's, so with many classes a few are made at a time.
        at_once = rows_at_once(len(rates), classes, per_class=max(len(given), classes))
        parts = zip(*map(fitted, rates.split(at_once)), strict=True)
        fits = (torch.cat(part).numpy() for part in parts)
        return cls(scores, model.transition_matrix, mix, rates.numpy(), *fits)

    def at(
        self, rates: NDArray[np.floating] | float, values: NDArray[np.float32]
    ) -> NDArray[np.float64]:
        """Interpolate values of shape (rates,) at other rates."""
        return np.asarray(np.interp(rates, self.rates, values))

    def model_at(self, rate: float, scale: float | None = None) -> NoiseModel:
        rate = max(float(rate), _RATES[0])
        biases = torch.tensor([float(self.at(rate, each)) for each in self.biases.T])
        logits = (self.scores * (scale or float(self.at(rate, self.scales)))).add_(biases)
        return NoiseModel(logits, at_noise_rates(self.pattern, self.mix, torch.tensor([rate]))[0])


def _agreement(scores: Tensor, labels: Tensor) -> float:
    """Return the z-score of the given labels' summed scores, against labels drawn at random."""
    shares = label_frequencies(labels, scores.shape[1])
    centred = scores - (scores @ shares)[:, None]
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
