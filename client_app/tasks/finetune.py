"""Stage 3: train the whole network, held near the frozen stage-2 teacher."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from client_app.job import Job
from client_app.tasks.supervised import network_learner
from fedltf_core.label_noise.selectors import relabelled
from fedltf_core.losses.distillation import distillation_loss
from fedltf_core.losses.rectified import rectified_cross_entropy
from fedltf_core.settings.phases import FinetuneSettings
from fedltf_core.training.learner import Batch
from fedltf_core.wire.protocol import TaskResult


def finetune(job: Job) -> TaskResult:
    """Train the student. With `relabel_above`, the teacher first replaces labels."""
    settings, labels = job.phase(FinetuneSettings), job.train_set.all_labels()
    taught, statistics = {}, {}
    if settings.has_teacher:
        teacher = job.frozen.teacher_logits()[: len(labels)]
        taught = {"teacher": teacher, "reviewed": job.train_set.reviewed}
        if settings.relabel_above is not None:
            given, labels = labels, relabelled(teacher, labels, above=settings.relabel_above)
            labels = job.train_set.keep_reviewed(labels)
            statistics["relabelled"] = (labels != given).float().mean().item()

    def loss(logits: Tensor, batch: Batch) -> Tensor:
        teacher = batch.get("teacher", logits)
        return finetune_loss(logits, teacher, batch["labels"], settings, batch.get("reviewed"))

    student, run = network_learner(job, loss), job.order.settings
    has_stage1 = any(phase.self_supervised and phase.rounds for phase in run.phases.values())
    if settings.has_teacher and run.model.type == "pretrained" and not has_stage1:
        # The probe was fitted under other images' statistics, and these would undo it at once.
        student.freeze_batch_norm()
    means = job.fit({"images": job.images(), "labels": labels, **taught})
    return job.result({"network": student.module}, **means, **statistics)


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
