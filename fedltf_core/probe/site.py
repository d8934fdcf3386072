"""A site's side of the probe: it answers each question with sums over its images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedltf_core.probe.labels import FOLDS, SiteLabels, in_large_cell
from fedltf_core.probe.noise import (
    class_mix,
    expected_counts,
    fit_noise,
    has_rare_class,
    log_likelihood,
    posterior,
)

Sums = dict[str, Tensor]

SCALES = tuple(2 ** (step / 3) for step in range(-3, 5))  # What is tried on the logits.
FEWEST_IN_CELL = 5  # Images of one class at one site, for a recall that counts.
_AGREEMENT_SCALE = 4.0
_RULED_OUT = -30.0  # The log-likelihood of the other classes, where a label is taken as right.
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Question:
    """What every site is sent alike. Unless another is given, the shape is (classes,).

    Attributes:
        layers: Shape (features + 1, models, penalties, classes), with the biases last. They give
            logits as if all classes were equally common.
        left_out: The fold that each model is trained without, shape (models,); FOLDS for none.
        centre: What is taken off the features, shape (features,).
        mix, transition_matrix: The federation's π, and its T of shape (classes, classes).
        label_weights: What an image with each label counts for.
        scored: Marks the classes that lie in several folds. Nothing is known of the others.
        bias: What calibration has added to the logits so far.
        log_prior: What the finished model adds to them; zeros if it is balanced.
        images: How many are in the sums, shape ().
        own_mix: Whether each site uses its own π, shape ().
        has_estimate: Whether the sites have fitted their noise in this fit, shape ().
    """

    layers: Tensor
    left_out: Tensor
    centre: Tensor
    mix: Tensor
    transition_matrix: Tensor
    label_weights: Tensor
    scored: Tensor
    bias: Tensor
    log_prior: Tensor
    images: Tensor
    own_mix: Tensor
    has_estimate: Tensor


@dataclass(frozen=True)
class Estimate:
    """What the probe makes of a site's images. It stays at the site, on the CPU.

    Attributes:
        logits: From out of fold and without any mix, shape (images, classes).
        mix, transition_matrix: The site's π and T.
        log_prior, scored, images: Those of the last `Question`.
        has_rare_class: Whether the probe is balanced and some class is rare, shape ().
    """

    logits: Tensor
    mix: Tensor
    transition_matrix: Tensor
    log_prior: Tensor
    scored: Tensor
    images: Tensor
    has_rare_class: Tensor

    @classmethod
    def stacked(cls, parts: Sequence[Self]) -> Self:
        """Put the estimates of several findings along a new first axis."""
        return cls(*map(torch.stack, zip(*(vars(each).values() for each in parts), strict=True)))

    def by_question(self) -> list[Self]:
        if self.logits.ndim == 2:
            return [self]
        return [type(self)(*each) for each in zip(*vars(self).values(), strict=True)]


@dataclass
class ProbeSite:
    """One site's images. The first `trained` are trained on, if they have a label or a vote.

    Attributes:
        features: Shape (images, features), on any device.
        folds: Those of `deal_folds`, shape (images,).
        min_images: No sum rests on fewer images with one label in one fold.
        label_folds: Those of `deal_folds`, if the sites keep that minimum between them.
        learn_noise: Without it, training takes every label for right.
        summed: The rows that are in the sums, if the caller has kept the minimum.
        own_noise: Without it, the site uses the federation's T.
    """

    features: Tensor
    labels: SiteLabels
    folds: Tensor
    trained: int
    classes: int
    min_images: int = 1
    label_folds: Tensor | None = None
    learn_noise: bool = True
    own_noise: bool = True
    estimate: Estimate | None = None
    summed: Tensor | None = None

    def answer_arrays(self, name: str, sent: Sums) -> Sums:
        """Answer a question that comes as named tensors, as it travels."""
        return self.answer(name, Question(**sent) if sent else None)

    def answer(self, name: str, question: Question | None) -> Sums:
        """Call the method of that name, which is one of those below."""
        if question is None:
            return self.moments()
        methods = {"gradient": self.gradient, "calibration": self.calibration, "noise": self.noise}
        return methods[name](question)

    def moments(self) -> Sums:
        """Sum up the features, their products, and the labels in each fold."""
        return feature_moments(self.features, self.rows) | self.label_moments()

    def label_moments(self) -> Sums:
        counts = self.cells().double()
        by_label = counts.sum(dim=0)
        return {
            "labels": counts,
            "entropy": -by_label.xlogy(by_label / max(1, len(self.rows))).sum(),
            "cells": (by_label >= max(FEWEST_IN_CELL, self.min_images)).double(),
        }

    def cells(self) -> Tensor:
        """Count the images in the sums by fold and label, shape (FOLDS, classes)."""
        cells = self.folds[self.rows] * self.classes + self._labels.leading
        return cells.bincount(minlength=FOLDS * self.classes).view(FOLDS, -1)

    def gradient(self, question: Question) -> Sums:
        """Sum up each model's loss, -ln P(label | image), and its gradient."""
        device = self.features.device
        layers, shape = question.layers.flatten(1).to(device), question.layers.shape
        loss, gradient = layers.new_zeros(shape[1:3]), torch.zeros_like(layers)
        for rows, weights, evidence, shift in self._terms(question, max(layers.shape)):
            counted = weights * (self.folds[rows] != question.left_out[:, None])  # (models, rows)
            counted, inputs = counted[:, None, None].to(device), self._inputs(rows, question)
            # (models, penalties, classes, rows), since a softmax over a short last axis is slow.
            logits = (layers.T @ inputs.T).view(*shape[1:], -1)
            log_probs = logits.add_(shift.to(device)).log_softmax(dim=2)
            joint = log_probs + evidence.to(device)
            log_label = joint.logsumexp(dim=2, keepdim=True)
            loss -= (counted * log_label).sum(dim=(2, 3))
            errors = log_probs.exp_().sub_(joint.sub_(log_label).exp_()).mul_(counted)
            gradient.addmm_(inputs.T, errors.flatten(0, 2).T)
        return {"loss": loss.cpu(), "gradient": gradient.view(shape).cpu()}

    def calibration(self, question: Question) -> Sums:
        """Judge each penalty and each scale out of fold, with derivatives by the classes' biases.

        A penalty is judged by a smooth count of the labels that it predicts. The likelihood would
        favour timid logits over right ones. That count's lead over a guess is summed too.
        """
        penalties = question.layers.shape[2]
        agreement, fit = torch.zeros(3, penalties), torch.zeros(penalties, len(SCALES))
        guess = normalize(question.log_prior.exp() * question.scored, p=1, dim=0)
        slope, curvature = torch.zeros(2, *fit.shape, self.classes)
        for rows, weights, evidence, shift in self._terms(question, penalties * self.classes):
            labels = self.labels.leading[rows]
            weights = weights * question.scored[labels]
            logits = self._out_of_fold(rows, question).permute(1, 2, 0).contiguous()
            chosen = smooth_choice(logits)
            agreed = weights * chosen[:, labels, torch.arange(len(rows))]
            lead = agreed - weights * (guess @ chosen)
            agreement += torch.stack([agreed, lead, lead.square()]).sum(dim=2)
            for column, scale in enumerate(SCALES):
                log_probs = (scale * logits + question.bias[:, None] + shift).log_softmax(dim=1)
                probs, joint = log_probs.exp(), log_probs + evidence
                fit[:, column] += joint.logsumexp(dim=1) @ weights
                slope[:, column] += (joint.softmax(dim=1) - probs) @ weights
                curvature[:, column] += (probs * (1 - probs)) @ weights
        return {"agreement": agreement, "fit": fit, "slope": slope, "curvature": curvature}

    def noise(self, question: Question) -> Sums:
        """Fit the site's T and π to its logits from out of fold, and keep all three."""
        logits = self._out_of_fold(torch.arange(len(self.folds)), question)[:, 0]
        first = self.labels.votes[:, 0]
        is_judged = (
            (torch.arange(len(first)) < self.trained) & (first >= 0) & question.scored[first]
        )
        pooled, weight = self.labels[is_judged].pooled(logits[is_judged])
        votes = self.labels.votes[is_judged]
        own, mix = fit_noise(pooled, votes, question.transition_matrix, weight=weight)
        used = own if self.own_noise else question.transition_matrix
        is_rare = torch.tensor(has_rare_class(question.mix) and not question.log_prior.any())
        told = question.log_prior, question.scored, question.images
        self.estimate = Estimate(logits, mix, used, *told, is_rare)

        is_told = torch.isin(is_judged.nonzero()[:, 0], self.rows)
        probs = posterior(pooled[is_told].add_(mix.log()), votes[is_told], own)
        counts = weight * expected_counts(probs, votes[is_told])
        probs = self._evidence(self._labels, own, question).add_(logits[self.rows])
        return {
            "counts": counts,
            "images": probs.add_(mix.log()).softmax(dim=1).sum(dim=0),
            "recalls": self._recalls(logits.argmax(dim=1)[self.rows], question.scored),
        }

    @cached_property
    def rows(self) -> Tensor:
        """The images that are in the sums."""
        if self.summed is not None:
            return self.summed
        rows = (self.labels.leading[: self.trained] >= 0).nonzero()[:, 0]
        labels, folds = self.labels.leading[rows], self.folds[rows]
        if self.label_folds is None:
            return rows[in_large_cell(labels * FOLDS + folds, self.min_images)]
        return rows[folds < self.label_folds[labels]]

    @cached_property
    def _labels(self) -> SiteLabels:
        return self.labels[self.rows]

    def _terms(self, question: Question, width: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield some rows, their weights, ln P(label | class), and what is added to the logits.

        The last two have shape (classes, rows). Weighing the labels makes class c commoner by a
        factor of (T @ weights)[c]. Both allow for that, so that the likelihood stays a true one.
        """
        mix, transition_matrix = question.mix, question.transition_matrix
        label_weights, leading = question.label_weights, self._labels.leading
        estimate = self.estimate if question.has_estimate else None
        if estimate and self.own_noise:
            transition_matrix = estimate.transition_matrix
        if question.own_mix:  # The site's few images of a class are all that tells it from others.
            counts = leading.bincount(minlength=self.classes)
            mix, label_weights = estimate.mix if estimate else class_mix(counts), 1 / (counts + 5)
            label_weights = label_weights / label_weights[leading].mean()
        lifts = torch.stack([transition_matrix @ label_weights, label_weights]).log()
        # Look-alikes would only repeat what the features say.
        of_groups = self._labels.group_evidence(self._labels.named_groups, self.classes)
        for some in _chunks(len(self.rows), width):
            labels = self._labels[some]
            lift = lifts[labels.certain(question.scored, learn_noise=self.learn_noise).long()]
            evidence = self._evidence(labels, transition_matrix, question) + of_groups[some] - lift
            weights = label_weights[labels.leading] * labels.reviewed.weights()
            yield self.rows[some], weights, evidence.T, (mix.log() + lift).T

    def _evidence(
        self, labels: SiteLabels, transition_matrix: Tensor, question: Question
    ) -> Tensor:
        """Return ln P(label | class), shape (rows, classes). T is the identity where it is sure."""
        evidence = log_likelihood(transition_matrix, labels.votes)
        certain = labels.certain(question.scored, learn_noise=self.learn_noise).nonzero()[:, 0]
        evidence[certain] = _RULED_OUT
        evidence[certain, labels.leading[certain]] = 0
        return evidence

    def _recalls(self, predicted: Tensor, scored: Tensor) -> Tensor:
        """Return how many classes have a recall here, and the sums of those and their variances."""
        labels = self._labels.leading
        images = labels.bincount(minlength=self.classes)
        counted = scored & (images >= max(FEWEST_IN_CELL, self.min_images))
        recalls = (labels[predicted == labels].bincount(minlength=self.classes) / images)[counted]
        variances = recalls * (1 - recalls) / images[counted]
        return torch.stack([counted.sum(), recalls.sum(), variances.sum()])

    def _inputs(self, rows: Tensor, question: Question) -> Tensor:
        """Return the centred features and a column of ones, shape (rows, features + 1)."""
        inputs = self.features.new_ones(len(rows), len(question.centre) + 1)
        torch.sub(self.features[rows], question.centre.to(inputs.device), out=inputs[:, :-1])
        return inputs

    def _out_of_fold(self, rows: Tensor, question: Question) -> Tensor:
        """Return logits by the models that lack the rows, shape (rows, penalties, classes)."""
        logits, folds = torch.zeros(len(rows), *question.layers.shape[2:]), self.folds[rows]
        for fold in folds.unique().tolist():
            layer = question.layers[:, fold].flatten(1).to(self.features.device)
            places = (folds == fold).nonzero()[:, 0]
            for some in _chunks(len(places), len(layer)):
                inputs = self._inputs(rows[places[some]], question)
                logits.flatten(1)[places[some]] = (inputs @ layer).cpu()
        return logits


def feature_moments(features: Tensor, rows: Tensor) -> Sums:
    width = features.shape[1]
    # Centred, so that float32 keeps the variation of features that are far from zero.
    mean = features[rows].sum(dim=0) / max(1, len(rows))
    products = features.new_zeros(width, width)
    for some in _chunks(len(rows), width):
        products.addmm_((centred := features[rows[some]] - mean).T, centred)
    mean, products = mean.cpu().double(), products.cpu().double()
    return {
        "features": len(rows) * mean,
        "products": products.addr_(mean, len(rows) * mean)[upper_triangle(width)],
    }


def smooth_choice(logits: Tensor) -> Tensor:
    """Soften the argmax over axis 1, in a way that the logits' size does not change."""
    sharp: Tensor = normalize(logits - logits.mean(dim=1, keepdim=True)) * logits.shape[1] ** 0.5
    return (_AGREEMENT_SCALE * sharp).softmax(dim=1)


def upper_triangle(width: int) -> Tensor:
    """Mark the half of XᵀX that travels."""
    return torch.ones(width, width, dtype=torch.bool).triu_()


def _chunks(rows: int, width: int) -> list[slice]:
    size = _VALUES_AT_ONCE // width + 1
    return [slice(row, row + size) for row in range(0, rows, size)]
