"""Stage 3: train the whole network, held near the frozen stage-2 teacher."""

from torch import Tensor

from client_app.job import Job
from fedltf_core.losses.distillation import distillation_loss
from fedltf_core.losses.rectified import rectified_cross_entropy
from fedltf_core.protocol import Report
from fedltf_core.settings.schema import FinetuneSettings


def finetune(job: Job) -> Report:
    settings = job.phase(FinetuneSettings)
    teacher_logits = job.frozen_outputs("teacher", job.network)
    student = job.loaded(job.network, job.models["network"])

    def batch_loss(rows: Tensor) -> Tensor:
        logits = job.hardware.forward(student, job.pixels(rows))
        return taught_loss(logits, teacher_logits[rows], job.labels(rows), settings)

    loss = job.train(student, batch_loss)
    return job.report({"network": student}, loss=loss)


def taught_loss(
    student: Tensor, teacher: Tensor, labels: Tensor, settings: FinetuneSettings
) -> Tensor:
    rectified = rectified_cross_entropy(student, teacher, labels)
    distilled = distillation_loss(student, teacher, temperature=settings.temperature)
    return settings.alpha * rectified + settings.beta * distilled
