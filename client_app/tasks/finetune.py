"""Stage 3: train the whole network, held near the frozen stage-2 teacher."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from client_app.tasks.supervised import fit_labels
from fedltf_core.label_noise.selectors import relabelled
from fedltf_core.losses.distillation import distillation_loss
from fedltf_core.losses.rectified import rectified_cross_entropy
from fedltf_core.settings.phases import FinetuneSettings
from fedltf_core.wire.protocol import Report


def finetune(job: Job) -> Report:
    """Train the student. With `relabel_above`, the teacher first replaces labels."""
    settings = job.phase(FinetuneSettings)
    if not settings.has_teacher:
        return fit_labels(
            job,
            job.models.network(),
            lambda logits, labels: finetune_loss(logits, logits, labels, settings),
        )
    teacher, labels = job.frozen.teacher_logits()[: len(job.train_set)], job.train_set.all_labels()
    if settings.relabel_above is not None:
        labels = relabelled(teacher, labels, above=settings.relabel_above)
        labels = job.train_set.keep_reviewed(labels)
    student = job.models.network()

    def batch_loss(rows: Tensor) -> Tensor:
        logits, reviewed = job.train_set.forward(student, rows), job.train_set.reviewed[rows]
        return finetune_loss(logits, teacher[rows], labels[rows], settings, reviewed)

    loss = job.train(student, batch_loss)
    if settings.relabel_above is None:
        return job.report({"network": student}, loss=loss)
    changed = (labels != job.train_set.all_labels()).float().mean().item()
    return job.report({"network": student}, loss=loss, relabelled=changed)


def finetune_loss(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    settings: FinetuneSettings,
    reviewed: Tensor | None = None,
) -> Tensor:
    """Return alpha * (rectified) CE + beta * distillation, shape (batch,), from logits.

    The rectified CE may discount a label, so those that are marked as `reviewed` get the plain one.
    """
    fit = cross_entropy(student, labels, reduction="none")
    if settings.rectify:
        rectified = rectified_cross_entropy(student, teacher, labels)
        fit = rectified if reviewed is None else torch.where(reviewed, fit, rectified)
    distilled = distillation_loss(student, teacher, temperature=settings.temperature)
    return settings.alpha * fit + settings.beta * distilled
