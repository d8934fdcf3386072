"""FedNoRo's tasks. Training adds ln(label shares) to the logits; scoring does not."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from client_app.tasks.supervised import fit_labels
from fedltf_core.losses.guided import guided_loss
from fedltf_core.settings.phases import FedNoRoSettings
from fedltf_core.wire.protocol import Report


def train_adjusted(job: Job) -> Report:
    offsets = job.label_shares().log()
    return fit_labels(
        job,
        job.received(),
        lambda logits, labels: cross_entropy(logits + offsets, labels, reduction="none"),
    )


def class_losses(job: Job) -> Report:
    """Report the global model's mean loss for each given class; -1 where there are too few."""
    logits, labels = job.outputs(job.received()).cpu(), job.given_labels().cpu()
    losses, classes = cross_entropy(logits, labels, reduction="none"), logits.shape[1]
    counts = labels.bincount(minlength=classes)
    means = labels.bincount(losses, minlength=classes) / counts
    return job.report({}, class_losses=torch.where(counts >= job.min_images, means, -1).numpy())


def train_robustly(job: Job) -> Report:
    if not job.order.options["noisy"]:
        return train_adjusted(job)
    settings, network = job.phase(FedNoRoSettings), job.received()
    teacher, offsets = job.outputs(network), job.label_shares().log()
    weight = settings.distillation_in_round(job.order.round)

    def batch_loss(rows: Tensor) -> Tensor:
        adjusted, labels = job.logits(network, rows) + offsets, job.labels(rows)
        return guided_loss(
            adjusted, teacher[rows], labels, weight=weight, temperature=settings.temperature
        )

    loss = job.train(network, batch_loss)
    return job.report({"network": network}, loss=loss)
