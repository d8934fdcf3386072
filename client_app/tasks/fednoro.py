"""FedNoRo's tasks. Training adds ln(label shares) to the logits; scoring does not."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from client_app.tasks.baselines import fit_labels
from fedltf_core.losses import fednoro_loss
from fedltf_core.settings.phases import FedNoRoSettings
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import FedNoRoOptions, TaskResult


def train_logit_adjusted(job: Job) -> TaskResult:
    """Train by cross-entropy with logit adjustment (Menon et al., 2021)."""
    offsets = job.train_set.class_prior().log()
    return fit_labels(
        job,
        job.models.network(),
        lambda logits, labels: cross_entropy(logits + offsets, labels, reduction="none"),
    )


def class_losses(job: Job) -> TaskResult:
    """Report the global model's mean loss for each given class; -1 where there are too few."""
    logits, labels = (
        job.train_set.outputs(job.models.network()).cpu(),
        job.train_set.all_labels().cpu(),
    )
    losses, classes = cross_entropy(logits, labels, reduction="none"), logits.shape[1]
    counts = labels.bincount(minlength=classes)
    means = labels.bincount(losses, minlength=classes) / counts
    return job.result({}, class_losses=torch.where(counts >= job.min_images, means, -1).numpy())


def train_with_distillation(job: Job) -> TaskResult:
    """Train as in the warm-up; a noisy site also distils, except for its reviewed labels."""
    if not job.options(FedNoRoOptions).noisy:
        return train_logit_adjusted(job)
    settings, network = job.phase(FedNoRoSettings), job.models.network()
    teacher, offsets = job.train_set.outputs(network), job.train_set.class_prior().log()
    weight = settings.distillation_in_round(job.order.round)

    def batch_loss(rows: Tensor) -> Tensor:
        adjusted, labels = (
            job.train_set.forward(network, rows) + offsets,
            job.train_set.labels(rows),
        )
        distilled = fednoro_loss(
            adjusted, teacher[rows], labels, weight=weight, temperature=settings.temperature
        )
        plain = cross_entropy(adjusted, labels, reduction="none")
        return torch.where(job.train_set.reviewed[rows], plain, distilled)

    loss = job.train(RowLearner(network, batch_loss))
    return job.result({"network": network}, loss=loss)
