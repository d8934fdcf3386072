"""Explain a site's labels in two steps, and fit both to those labels.

Class scores give the probabilities of the true class, and the site turns class c into label y with
probability T[c, y]. A weak model disagrees with the labels mostly where it is unsure, and noise
also where it is sure, which tells the two apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedltf_core.chunks import row_chunks
from fedltf_core.label_noise.transition_matrix import posterior

# The priors are normal. This one turns scores with a root mean square of 1 into logits.
USUAL_SCALE, _LOG_SCALE_SPREAD = 2.2, 0.25
_USUAL_LOG_ODDS = -2.0  # Of a wrong label. Its spread is 1.
_BIAS_SPREAD, _PAIR_SPREAD, _EXPONENT_SPREAD = 1.5, 0.7, 0.5


@dataclass(frozen=True)
class NoiseModel:
    """How a site's labels came about.

    Attributes:
        logits: For the true class, from the image alone, shape (images, classes).
        transition_matrix: T[class, label], shape (classes, classes).
    """

    logits: Tensor
    transition_matrix: Tensor

    def probs(self, labels: Tensor) -> Tensor:
        """Return P(class | image, label), shape (images, classes). A negative label is none."""
        return posterior(self.logits, labels, self.transition_matrix)


def fit_noise_model(logits: Tensor, labels: Tensor, *, keep_scale: bool = False) -> NoiseModel:
    """Fit a factor on the logits, the site's mix of classes, and T.

    Args:
        logits: Shape (images, classes), as if all classes were equally common. No image's own
            label may have shaped them.
        labels: The given labels, shape (images,); negative where there is none.
        keep_scale: Leave the factor at 1.
    """
    labelled, classes = labels >= 0, logits.shape[1]
    known, given = logits[labelled], labels[labelled]
    log_shares = log_class_shares(given.bincount(minlength=classes))
    log_scale, odds, exponent = (torch.zeros(()) for _ in range(3))
    bias, pairs = torch.zeros(classes), torch.zeros(classes, classes)

    def adjusted(scores: Tensor) -> Tensor:
        scale = 1 if keep_scale else (_LOG_SCALE_SPREAD * log_scale).exp()
        return (scale * scores).add_(log_shares).add_(_BIAS_SPREAD * bias)

    def log_transition() -> Tensor:
        # Mistakes fall on a class as often as labels do, which protects a rare one. The labels may
        # show that they fall evenly, an exponent of 0, and then most of its labels can be wrong.
        targets = ((1 + _EXPONENT_SPREAD * exponent) * log_shares).log_softmax(dim=0)
        mistakes = _USUAL_LOG_ODDS + odds + targets + _PAIR_SPREAD * pairs
        return (mistakes * (1 - torch.eye(classes))).log_softmax(dim=1)

    def log_likelihood() -> Iterator[Tensor]:
        for some_logits, some_labels in row_chunks(known, given):
            joint = adjusted(some_logits).log_softmax(dim=1) + log_transition().T[some_labels]
            yield joint.logsumexp(dim=1).sum()

    maximise_posterior(log_likelihood, [log_scale, odds, exponent, bias, pairs])
    return NoiseModel(adjusted(logits), log_transition().exp())


def log_class_shares(counts: Tensor) -> Tensor:
    """Return the log of each class's share, shape (classes,). Half an image keeps it finite."""
    return (counts + 0.5).log().log_softmax(dim=0)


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
