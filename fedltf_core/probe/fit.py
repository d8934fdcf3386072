"""Fit the probe, with one operation: ask every site, and take the sum of the answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from fedltf_core.arrays import FEW_CLASSES
from fedltf_core.probe.labels import FOLDS
from fedltf_core.probe.noise import (
    USUAL_RATE,
    class_mix,
    has_rare_class,
    shared_transition_matrix,
    without_pattern,
)
from fedltf_core.probe.site import SCALES, Question, Sums, upper_triangle

# Takes the name of a ProbeSite's method, its question, and the shapes of the sums.
Ask = Callable[[str, Question | None, Mapping[str, tuple[int, ...]]], Sums]
# Whether the site alone predicts the label in a way that misleads a probe which is blind to it.
SiteEffect = Literal["none", "shortcut", "unknown"]
_PASSES, _STEPS = 4, 3
SUMS_IN_A_FIT = _PASSES * (_STEPS + 3)
# Ridge penalties, in units of the standardised features' mean square length. Each pass tries the
# best so far and its two neighbours, but none above 12, which suited no set that has groups.
USUAL_PENALTY, _PENALTY_STEP = 4.0, 3.0
# A further penalty on the logits' squares brings the fit nearer to discriminant analysis, which
# helps rare classes, and makes the loss so nearly quadratic that a few steps suffice.
# It is stronger under a shortcut, where a site's few exceptions must not be learnt by heart.
_LOGIT_PENALTY, _SHORTCUT_LOGIT_PENALTY = 0.3, 0.6
_USUAL_SCALE = 3.0  # What calibration first multiplies the penalised logits by.
# The penalties fall with the number of classes, but only up to this many, or steps would overshoot.
_MOST_SHARPENING = 10
_LEAST_VARIANCE = 0.01  # Of the features' mean, so that standardising blows up no rounding.
_UNEVEN_BELOW = 0.8  # Of the mean count of a class.
_TELLING_SITES = 0.05  # The share of the labels' entropy that the site must explain.
_CLEARLY = 0.5  # Of a standard error. Both fits see the same images, so they differ by less.
_BEATS_CHANCE = 3.0  # In standard errors.
_TIE = 0.01  # In images.
_ABSENT_MARGIN = 3.0  # Below the mean logit.
_WEIGHTS_AT_ONCE = 2**22
_TINY = 1e-10


@dataclass(frozen=True)
class Options:
    """The settings of one fit of the probe.

    `ridge`, `balance` and `weigh_sites` are those of the phase.

    Attributes:
        sites: How many answer.
        standardise: Give each feature the same spread, unless the caller has weighed them.
        ordered: The classes are grades.
        even_mistakes: Expect at first as many mistakes from a common class as from the rarest.
            At one rate for all, every label of a rare finding could pass for a mistake.
    """

    features: int
    classes: int
    sites: int = 1
    ridge: float | None = None
    balance: bool | Literal["auto"] = True
    weigh_sites: bool = True
    standardise: bool = True
    ordered: bool = False
    even_mistakes: bool = False


@dataclass(frozen=True)
class Probe:
    """A finished fit.

    Attributes:
        last: The last question, which holds the calibrated layers of the chosen penalty.
        loss: The full model's mean loss.
        label_counts: Of the images in the sums, shape (classes,).
        cell_recall: The mean recall out of fold, over the cells of site and class; 0 without any.
        cell_error: Its standard error.
        scale: What calibration has multiplied the logits by.
    """

    last: Question
    ridge: float
    loss: float
    label_counts: Tensor
    cell_recall: float
    cell_error: float
    scale: float
    site_effect: SiteEffect = "none"

    def layer(self) -> dict[str, Tensor]:
        """Return the state of a linear layer that gives the full model's logits."""
        layer, absent = self.last.layers[:, -1, 0].clone(), self.label_counts <= 0
        if not absent.all():  # Such a class never wins, but is within the reach of fine-tuning.
            layer[:, absent] = layer[:, ~absent].mean(dim=1, keepdim=True)
            layer[-1, absent] -= _ABSENT_MARGIN
        bias = layer[-1] - self.last.centre @ layer[:-1] + self.last.log_prior
        return {"weight": layer[:-1].T, "bias": bias}


@torch.no_grad()
def fit_probe(ask: Ask, options: Options) -> Probe:
    """Fit the layer that is blind to the sites, unless their own mixes remove a shortcut."""
    moments, classes = _moments(ask, options), options.classes
    axes = _Axes.of(moments, options.standardise)
    fit = partial(_fit, ask, options, axes, moments["labels"].float())

    counts = moments["labels"].sum(dim=0)
    entropy = -counts.xlogy(counts / counts.sum().clamp_min(1)).sum()
    by_chance = (options.sites - 1) * (classes - 1) / 2
    if entropy - moments["entropy"] - by_chance <= _TELLING_SITES * entropy:
        return fit(own_mix=False)
    if not options.weigh_sites or 2 * (moments["cells"] > 1).sum() < (counts > 0).sum():
        return replace(fit(own_mix=False), site_effect="unknown")
    mixed, blind = fit(own_mix=True), fit(own_mix=False)
    # Where the sites merely hold different classes, their mixes cost accuracy.
    if mixed.cell_recall - blind.cell_recall <= _CLEARLY * max(mixed.cell_error, blind.cell_error):
        return blind
    _fit_noise(ask, mixed.last)  # The sites hold the other fit's estimates.
    return replace(mixed, site_effect="shortcut")


@torch.no_grad()
def refit(ask: Ask, options: Options, probe: Probe) -> dict[str, Tensor]:
    """Fit the full model anew, at fewer sites. It keeps the probe's penalty, biases and noise."""
    axes = _Axes.of(_moments(ask, options), options.standardise)
    question = replace(probe.last, left_out=torch.tensor([FOLDS]), centre=axes.centre)
    weights, ridges = (
        torch.zeros(len(axes.spectrum), 1, 1, options.classes),
        torch.tensor([probe.ridge]),
    )
    for _ in range(2):
        weights, _ = _descend(ask, question, axes, weights, probe.ridge, ridges)
    layers = probe.scale * axes.layers(weights)
    layers[-1] += question.bias
    return replace(probe, last=replace(question, layers=layers)).layer()


def _moments(ask: Ask, options: Options) -> Sums:
    features, classes = options.features, options.classes
    shapes = {
        "features": (features,),
        "products": (features * (features + 1) // 2,),
        "labels": (FOLDS, classes),
        "entropy": (),
        "cells": (classes,),
    }
    return ask("moments", None, shapes)


@dataclass(frozen=True)
class _Axes:
    """The principal axes of the features, along which the loss curves almost independently.

    Attributes:
        centre: The features' mean, shape (features,).
        basis: Turns weights along the axes into layers, shape (features + 1, axes).
        spectrum: The images' summed squares along each axis, shape (axes, 1, 1, 1).
    """

    centre: Tensor
    basis: Tensor
    spectrum: Tensor

    @classmethod
    def of(cls, moments: Sums, standardise: bool) -> "_Axes":
        images = max(float(moments["labels"].sum()), 1)
        mean, width = moments["features"].double() / images, len(moments["features"])
        scatter = torch.zeros(width, width, dtype=torch.float64)
        scatter[upper_triangle(width)] = moments.pop("products").double()
        variances = scatter.addr_(mean, mean, alpha=-images).diag().clamp_min(0) / images
        floor = max(_LEAST_VARIANCE * float(variances.mean()), 1e-12 * float(mean @ mean), 1e-24)
        factors = (variances * standardise + floor).rsqrt()
        factors /= (variances @ factors.square()).clamp_min(1e-3).sqrt()
        spectrum, axes = torch.linalg.eigh(scatter.mul_(factors).mul_(factors[:, None]), UPLO="U")
        kept = spectrum > 1e-4  # Few images span few axes.
        basis = torch.block_diag((factors[:, None] * axes[:, kept]).float(), torch.ones(1, 1))
        spectrum = torch.cat([spectrum[kept].float(), torch.tensor([images])])
        return cls(mean.float(), basis, spectrum[:, None, None, None])

    def layers(self, weights: Tensor) -> Tensor:
        return (self.basis @ weights.flatten(1)).view(-1, *weights.shape[1:])


def _fit(ask: Ask, options: Options, axes: _Axes, by_fold: Tensor, *, own_mix: bool) -> Probe:
    """Train five fold models and the full one, and in between let the sites refit their noise."""
    classes, counts = options.classes, by_fold.sum(dim=0)
    # Under a shortcut the federation's mix says only how large each site is.
    balance = bool(options.balance) if own_mix else options.balance
    weights = torch.zeros(len(axes.spectrum), FOLDS + 1, 1, classes)
    mix = class_mix(counts)
    rate = USUAL_RATE * (mix.min() / mix)[:, None] if options.even_mistakes else USUAL_RATE
    question = Question(
        layers=weights,
        left_out=torch.arange(FOLDS + 1),
        centre=axes.centre,
        transition_matrix=without_pattern(mix, rate, ordered=options.ordered),
        scored=(by_fold > 0).sum(dim=0) > 1,
        bias=torch.zeros(classes),
        images=counts.sum(),
        own_mix=torch.tensor(own_mix),
        has_estimate=torch.tensor(False),
        **_mixes(counts, counts, balance),
    )
    ridge, scale = options.ridge or USUAL_PENALTY, _USUAL_SCALE
    is_fixed = options.ridge or classes > FEW_CLASSES
    for _ in range(_PASSES):
        steps = torch.tensor([0] if is_fixed else [-1, 0, 1])
        ridges = min(ridge, options.ridge or USUAL_PENALTY) * _PENALTY_STEP**steps
        weights, loss = _descend(ask, question, axes, weights, ridge, ridges)

        layers = scale * axes.layers(weights)
        best, factor, bias, beats_chance = _calibrate(ask, replace(question, layers=layers))
        ridge, scale, weights = float(ridges[best]), scale * factor, weights[:, :, [best]]
        layers = factor * layers[:, :, [best]]
        layers[-1] += bias

        question = last = replace(question, layers=layers, bias=bias)
        sums = _fit_noise(ask, last)
        if beats_chance:
            shared = shared_transition_matrix(sums["counts"].float(), mix, ordered=options.ordered)
            question = replace(
                last,
                transition_matrix=shared,
                has_estimate=torch.tensor(True),
                **_mixes(counts, sums["images"].float(), balance),
            )
    cells, recalls, variances = sums["recalls"].clamp_min(0).tolist()
    mean_loss, cells = float(loss[best] / counts.sum().clamp_min(1)), max(cells, 1)
    return Probe(last, ridge, mean_loss, counts, recalls / cells, variances**0.5 / cells, scale)


def _mixes(labels: Tensor, images: Tensor, balance: bool | str) -> dict[str, Tensor]:
    """Return a question's fields that follow from the counts by label and by estimated class."""
    # Wrong labels can fill a rare class's count, so the estimated counts have a say.
    is_uneven = has_rare_class(labels, _UNEVEN_BELOW) or has_rare_class(images, _UNEVEN_BELOW)
    balanced = is_uneven if balance == "auto" else balance
    # A class without images is learnt as one of usual size that never occurs.
    usual = labels.sum() / (labels > 0).sum().clamp_min(1)
    label_mix, mix = (class_mix(each.where(labels > 0, usual)) for each in (labels, images))
    weights = label_mix ** -float(balanced)
    return {
        "mix": mix,
        "label_weights": weights / (weights @ labels / labels.sum()).nan_to_num(1),
        "log_prior": (len(mix) * mix).log() * (not balanced),
    }


def _descend(
    ask: Ask, question: Question, axes: _Axes, start: Tensor, ridge: float, ridges: Tensor
) -> tuple[Tensor, Tensor]:
    """Go on from the weights of one `ridge` to those of several, with the full models' losses."""
    classes = start.shape[3]
    on_logits = _SHORTCUT_LOGIT_PENALTY if question.own_mix else _LOGIT_PENALTY

    def penalty(ridges: Tensor) -> Tensor:
        both = (1 + on_logits) * ridges[:, None] + on_logits * axes.spectrum
        return both / min(classes, _MOST_SHARPENING)

    def objective(left_out: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        layers = axes.layers(weights)
        shapes = {"loss": tuple(layers.shape[1:3]), "gradient": tuple(layers.shape)}
        sums = ask("gradient", replace(question, layers=layers, left_out=left_out), shapes)
        gradient = torch.tensordot(axes.basis.T, sums["gradient"].float(), 1)
        loss = sums["loss"] + (penalties * weights.square()).sum(dim=(0, 3)) / 2
        return loss, gradient.add_(penalties * weights)

    penalties = penalty(ridges)
    curvature = axes.spectrum / classes + penalties
    weights = start * (axes.spectrum / classes + penalty(torch.tensor([ridge]))) / curvature
    # With many classes a few models go at a time, since L-BFGS keeps copies of them.
    at_once = max(1, _WEIGHTS_AT_ONCE // weights[:, 0].numel())
    for models in torch.arange(len(question.left_out)).split(at_once):
        weights[:, models], loss = minimise(
            partial(objective, question.left_out[models]), weights[:, models], 1 / curvature, _STEPS
        )
    return weights, loss[-1]


def _calibrate(ask: Ask, question: Question) -> tuple[int, float, Tensor, bool]:
    """Return the best penalty's index, a factor for its logits, and each class's new bias.

    A rare class's few images are learnt by heart, so without a bias new ones would score too low.
    The last value says whether the labels are predicted better than by chance. Until they are,
    neither the penalty nor T may follow the folds, or chance would be scored as skill.
    """
    penalties, classes = question.layers.shape[2:]
    by_class = penalties, len(SCALES), classes
    shapes = {
        "agreement": (3, penalties),
        "fit": by_class[:2],
        "slope": by_class,
        "curvature": by_class,
    }
    sums = ask("calibration", question, shapes)
    agreement, lead, squares = sums["agreement"]
    # The sites' own mixes are tried only where the site already tells the label.
    beats_chance = bool(question.own_mix or (lead > _BEATS_CHANCE * squares.sqrt()).any())
    agreement[penalties // 2] += _TIE  # Two classes often tie, and rounding must not decide.
    best = int(agreement.argmax()) if beats_chance else penalties // 2
    # One Newton step for each scale, under a standard normal prior.
    slope = (sums["slope"][best].float() - question.bias) * question.scored
    steps = slope / (sums["curvature"][best].float().abs() * classes / (classes - 1) + 1)
    # Of equals the middle one, so that the scale stays if no image is scored.
    order = torch.tensor(SCALES).log().abs().argsort()
    column = int(order[(sums["fit"][best] + (slope * steps).sum(dim=1) / 2)[order].argmax()])
    return best, SCALES[column], question.bias + steps[column].clamp(-2, 2), beats_chance


def _fit_noise(ask: Ask, question: Question) -> Sums:
    classes = len(question.mix)
    shapes = {"counts": (classes, classes), "images": (classes,), "recalls": (3,)}
    return {name: total.clamp_min(0) for name, total in ask("noise", question, shapes).items()}


def minimise(
    objective: Callable[[Tensor], tuple[Tensor, Tensor]],
    weights: Tensor,
    preconditioner: Tensor,
    steps: int,
) -> tuple[Tensor, Tensor]:
    """Return better weights, of shape (features, models, penalties, classes), and their losses.

    `objective` gives each model's loss, shape (models, penalties), and the gradient. A line search
    would cost more sums, so a step that raises a model's loss is undone, and the next is halved.
    """
    loss, gradient = objective(weights)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    size = torch.ones_like(_dot(weights, weights))
    for _ in range(steps):
        step = -size * _direction(gradient, history, preconditioner)
        new_loss, new_gradient = objective(weights + step)
        curvature = _dot(step, change := new_gradient - gradient)
        history.append((step, change, torch.where(curvature > _TINY, 1 / curvature, 0)))
        better = (new_loss <= loss)[None, :, :, None]
        weights, gradient = weights + better * step, new_gradient.where(better, gradient)
        loss, size = loss.minimum(new_loss), torch.where(better, 1, size / 2)
    return weights, loss


def _direction(
    gradient: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], preconditioner: Tensor
) -> Tensor:
    """Multiply the gradient by the estimated inverse Hessian (Nocedal, 1980)."""
    direction, alphas = gradient.clone(), []
    for step, change, rho in reversed(history):
        alphas.append(rho * _dot(step, direction))
        direction -= alphas[-1] * change
    direction *= preconditioner
    if history:
        _, change, rho = history[-1]
        direction *= torch.where(rho > 0, 1 / (rho * _dot(change, preconditioner * change)), 1)
    for (step, change, rho), alpha in zip(history, reversed(alphas), strict=True):
        direction += step * (alpha - rho * _dot(change, direction))
    return direction


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=(0, 3), keepdim=True)
