"""The losses and their helpers. A loss gives one value per image, unless it says otherwise."""

import math
from typing import Literal

import torch
from torch import Tensor, lerp, nn
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div, nll_loss, normalize

_EPSILON = 1e-12  # A norm has no gradient at zero, which is where every round starts.
_FLOOR = 1e-8  # All that keeps the loss from falling for ever.
_DISTILLATION_SHARPNESS = 3
_LSR_FLOOR = 1e-6


def distillation_loss(student: Tensor, teacher: Tensor, *, temperature: float) -> Tensor:
    """Return T² * KL(teacher || student), both softened by the temperature T.

    Knowledge distillation (Hinton et al., 2015, arXiv:1503.02531).

    Args:
        student: Logits, shape (batch, classes).
        teacher: Logits, shape (batch, classes). Receives no gradient.
        temperature: Positive. The factor T² keeps the gradient's size as T changes.

    Returns:
        One loss per image, shape (batch,).
    """
    softened = [(logits / temperature).log_softmax(dim=1) for logits in (student, teacher.detach())]
    terms = kl_div(softened[0], softened[1], reduction="none", log_target=True)
    return temperature**2 * terms.sum(dim=1)


def rectified_cross_entropy(student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    """Return exp(-D) * CE + D, where D = KL(student || teacher) (Zhan et al., ACML 2024).

    Gradient flows through both uses of D: the student may discount a label by
    leaving the teacher, but pays D for it.

    Args:
        student: Logits, shape (batch, classes).
        teacher: Logits, shape (batch, classes). Receives no gradient.
        labels: The given labels, shape (batch,).

    Returns:
        One loss per image, shape (batch,).
    """
    log_student = student.log_softmax(dim=1)
    log_teacher = teacher.detach().log_softmax(dim=1)
    divergence = (log_student.exp() * (log_student - log_teacher)).sum(dim=1)
    return (-divergence).exp() * nll_loss(log_student, labels, reduction="none") + divergence


def forward_corrected_loss(
    logits: Tensor, labels: Tensor, transition_matrix: Tensor, certain: Tensor | None = None
) -> Tensor:
    """Return -ln Σ_c p_c T[c, y]: the cross-entropy of the label that the noise would give.

    Forward loss correction (Patrini et al., 2017, arXiv:1609.03683).

    Args:
        logits: For the true class, shape (batch, classes).
        labels: The given labels, shape (batch,).
        transition_matrix: T[class, label], shape (classes, classes).
        certain: Marks the labels that are known to be right, shape (batch,). They get plain CE.

    Returns:
        One loss per image, shape (batch,).
    """
    log_probs = logits.log_softmax(dim=1)
    corrected = -(log_probs + transition_matrix.T[labels].log()).logsumexp(dim=1)
    if certain is None:
        return corrected
    return nll_loss(log_probs, labels, reduction="none").where(certain, corrected)


def symmetric_cross_entropy(
    logits: Tensor, labels: Tensor, *, alpha: float, beta: float, log_zero: float
) -> Tensor:
    """Return alpha * CE + beta * reverse CE per image, for logits of shape (batch, classes).

    Symmetric cross-entropy (Wang et al., 2019).

    Reverse CE swaps prediction and label, and takes the negative number `log_zero` for ln 0. It is
    bounded, which limits the gradient from a label that the network disagrees with.
    """
    forward = cross_entropy(logits, labels, reduction="none")
    reverse = -log_zero * (1 - (-forward).exp())
    return alpha * forward + beta * reverse


class ParameterDistance:
    """How far a module's parameters are from those that it had when this was made.

    The proximal term of FedProx (Li et al., 2020) and FedCorr (Xu et al., 2022).
    """

    def __init__(self, module: nn.Module) -> None:
        self._pairs = [(each, each.detach().clone()) for each in module.parameters()]

    def squared(self) -> Tensor:
        return torch.stack(
            [(current - initial).square().sum() for current, initial in self._pairs]
        ).sum()

    def norm(self) -> Tensor:
        return (self.squared() + _EPSILON).sqrt()


def mixup_loss(logits: Tensor, labels: Tensor, other_labels: Tensor, *, lam: float) -> Tensor:
    """Return the cross-entropy of blended images against both of their labels.

    Mixup (Zhang et al., 2018).

    Args:
        logits: Of the blends, shape (batch, classes).
        labels, other_labels: Of the two images in each blend, shape (batch,).
        lam: The first image's weight in the blend, the paper's λ.

    Returns:
        One loss per image, shape (batch,).
    """
    first, second = (
        cross_entropy(logits, each, reduction="none") for each in (labels, other_labels)
    )
    return lerp(second, first, lam)


def mask_losses(losses: Tensor, kept: Tensor) -> Tensor:
    """Rescale a batch's losses so that their mean is that of the kept ones.

    Both tensors and the result have shape (batch,), and `kept` is boolean. With none kept the
    result has no gradient, so that the network skips the step.
    """
    count = int(kept.sum())
    return losses * kept * (len(losses) / count) if count else torch.zeros_like(losses)


def gradient_only(losses: Tensor) -> Tensor:
    """Train a second network by adding this to a loss, without changing the reported value."""
    return losses - losses.detach()


def coteaching_losses(
    first: Tensor, second: Tensor, labels: Tensor, *, forget: float, kept: Tensor | bool = False
) -> tuple[Tensor, Tensor]:
    """Give each network the cross-entropy of the images that the other finds easiest.

    This is Co-teaching (Han et al., 2018).

    Args:
        first, second: The two networks' logits, shape (batch, classes).
        labels: The given labels, shape (batch,).
        forget: The fraction of the batch that is dropped.
        kept: Marks the images that are never dropped, shape (batch,).

    Returns:
        Each network's losses, shape (batch,).
    """
    first_losses, second_losses = (
        cross_entropy(logits, labels, reduction="none") for logits in (first, second)
    )
    return (
        mask_losses(first_losses, small_loss_mask(second_losses, forget) | kept),
        mask_losses(second_losses, small_loss_mask(first_losses, forget) | kept),
    )


def small_loss_mask(losses: Tensor, forget: float) -> Tensor:
    """Keep all but the fraction `forget` with the largest losses, and at least one."""
    count = max(1, math.floor(round((1 - forget) * len(losses), 9)))
    return losses.detach().argsort(stable=True).argsort() < count


def losses_by_class(logits: Tensor) -> Tensor:
    """Return the cross-entropy that each class would give as the label, shape (batch, classes)."""
    return -(logits.softmax(dim=1) + _FLOOR).log()


def cores_loss(logits: Tensor, labels: Tensor, label_prior: Tensor, *, beta: float) -> Tensor:
    """Return CE less beta times the expected CE of a label drawn from the prior.

    This is the confidence-regularised loss of CORES (Cheng et al., 2021).

    Args:
        logits: Shape (batch, classes).
        labels: The given labels, shape (batch,).
        label_prior: The frequency of each given label, shape (classes,).
        beta: The weight of the regulariser, which rewards confident predictions.

    Returns:
        One loss per image, shape (batch,). It may be negative.
    """
    return cross_entropy(logits, labels, reduction="none") - beta * (
        losses_by_class(logits) @ label_prior
    )


def fednoro_loss(
    student: Tensor, teacher: Tensor, labels: Tensor, *, weight: float, temperature: float
) -> Tensor:
    """Return weight * KL(teacher || student) + (1 - weight) * CE.

    The loss of FedNoRo's noisy sites (Wu et al., 2023).

    Args:
        student: Logits after logit adjustment, shape (batch, classes).
        teacher: The global model's plain logits, of the same shape. Receives no gradient.
        labels: The given labels, shape (batch,).
        weight: From 0 to 1.
        temperature: Divides the teacher's logits only.

    Returns:
        One loss per image, shape (batch,).
    """
    target = (teacher.detach() / temperature).log_softmax(dim=1)
    terms = kl_div(student.log_softmax(dim=1), target, reduction="none", log_target=True)
    fit = cross_entropy(student, labels, reduction="none")
    return weight * terms.sum(dim=1) + (1 - weight) * fit


def lsr_loss(
    plain: Tensor,
    augmented: Tensor,
    labels: Tensor,
    *,
    blend: float,
    gamma: float,
    entropy_weight: float,
    form: Literal["code", "paper"],
) -> Tensor:
    """Fit the labels with a sharpened blend of two predictions, and make the two agree.

    Local self-regularisation (Jiang, Sun, Wang and Liu, 2022).

    Args:
        plain, augmented: The logits of an image and of a changed copy, shape (batch, classes).
        labels: The given labels, shape (batch,).
        blend: The plain image's share.
        gamma: The weight of their Jensen-Shannon divergence.
        entropy_weight: Used by the code's form alone.
        form: The authors' code takes a second softmax of probabilities, which bounds the loss.

    Returns:
        One loss per image, shape (batch,).
    """
    squared = (blend * plain.softmax(dim=1) + (1 - blend) * augmented.softmax(dim=1)).square()
    sharpened = squared / squared.sum(dim=1, keepdim=True)
    first, second = (
        (_DISTILLATION_SHARPNESS * logits).softmax(dim=1).clamp_min(_LSR_FLOOR)
        for logits in (plain, augmented)
    )
    middle = (first + second) / 2
    divergence = (first * (first / middle).log() + second * (second / middle).log()).sum(dim=1) / 2
    if form == "paper":
        fit = nll_loss(sharpened.clamp_min(1e-30).log(), labels, reduction="none")
        return fit + gamma * divergence
    entropy = -(first.softmax(dim=1) * first.log_softmax(dim=1)).sum(dim=1)
    fit = cross_entropy(sharpened, labels, reduction="none")
    return fit + gamma * divergence / plain.shape[1] + entropy_weight * entropy


def byol_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Measure the squared distance between two directions, from 0 to 4.

    BYOL's regression loss (Grill et al., 2020).

    Args:
        prediction: The online network's output for one view, shape (batch, width).
        target: The target network's output for the other view. Receives no gradient.

    Returns:
        One loss per image, shape (batch,).
    """
    return 2 - 2 * cosine_similarity(prediction, target.detach(), dim=1)


def simsiam_loss(prediction: Tensor, projection: Tensor) -> Tensor:
    """Return half the negative cosine similarity: one direction's part of the loss.

    SimSiam's loss (Chen and He, 2021).

    Args:
        prediction: The predictor's output for one view, shape (batch, width).
        projection: The projector's output for the other view. Receives no gradient.

    Returns:
        One loss per image, shape (batch,).
    """
    return -cosine_similarity(prediction, projection.detach(), dim=1) / 2


def simclr_loss(first: Tensor, second: Tensor, *, temperature: float) -> Tensor:
    """Return NT-Xent: each view picks its positive from among the batch's other views.

    This is SimCLR's loss (Chen et al., 2020).

    Args:
        first, second: The projections of two views of each image, shape (batch, width).
        temperature: Divides the cosine similarities.

    Returns:
        The mean over each image's two views, shape (batch,).
    """
    views, count = normalize(torch.cat([first, second]), dim=1), len(first)
    similarities = (views @ views.T / temperature).fill_diagonal_(-torch.inf)
    positives = torch.arange(2 * count, device=views.device).roll(count)
    return cross_entropy(similarities, positives, reduction="none").view(2, count).mean(dim=0)


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, *, temperature: float) -> Tensor:
    """Return InfoNCE: each query picks its key from among the queue's negatives.

    This is MoCo's loss (He et al., 2020).

    Args:
        queries: Shape (batch, width).
        keys: Unit rows of the same shape. Receives no gradient.
        queue: Unit rows, shape (negatives, width).
        temperature: Divides the cosine similarities.

    Returns:
        One loss per image, shape (batch,).
    """
    queries = normalize(queries, dim=1)
    positive = (queries * keys.detach()).sum(dim=1, keepdim=True)
    return -(torch.cat([positive, queries @ queue.T], dim=1) / temperature).log_softmax(dim=1)[:, 0]
