"""A site's part in FedLTF: learn features, fit a linear probe, and fine-tune under its teaching."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn

from client_app.job import Job
from client_app.objectives import OBJECTIVES, Objective
from client_app.tasks.baselines import network_learner
from fedltf_core.hardware import inference_batch_size
from fedltf_core.label_noise import relabelled
from fedltf_core.losses import distillation_loss, rectified_cross_entropy
from fedltf_core.models import adapt_to_raw, adapt_to_standardised
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.settings.phases import FinetuneSettings, PretrainSettings
from fedltf_core.training.learner import Batch, Learner
from fedltf_core.training.loop import shuffled_rows
from fedltf_core.wire.protocol import ProbeOptions, TaskResult

_ENOUGH_IMAGES = 512


def pretrain(job: Job) -> TaskResult:
    """Train the online network, and report how far its projections are from collapse."""
    settings, ssl = job.phase(PretrainSettings), job.order.settings.ssl
    objective, generator = OBJECTIVES[ssl.type], job.generator("views")

    def build() -> Objective:
        online = job.models.empty(lambda: OnlineNetwork(job.models.new_network(), settings, ssl))
        return objective(online, settings, ssl, job.hardware)

    learner = job.learner(build, "online", objective.variant(job))
    learner.load_state(job)
    means = job.fit(
        {"images": job.images()},
        draw=lambda count: learner.draw(count, job.order.model.channels, generator),
    )
    learner.save_state(job)
    return job.result({"online": learner.online}, **means)


def calibrate(job: Job) -> TaskResult:
    """Send the encoder back with the statistics of up to 512 of the site's images.

    Those that stage 1 leaves describe augmented views, which the later stages never see.
    """
    encoder = job.models.load(job.models.new_backbone, job.models.weights["encoder"])
    batch_size = inference_batch_size(job.order.model.image_size)
    enough = batch_size * (_ENOUGH_IMAGES // batch_size)
    rows = shuffled_rows(len(job.train_set), job.generator("batches"))[:enough]
    # Every batch counts the same in the average, so none may be a small remainder.
    batches = rows.tensor_split(math.ceil(len(rows) / batch_size))
    with job.hardware.autocast():
        update_bn(map(job.train_set.pixels, batches), encoder)
    return job.result({"encoder": encoder})


def feature_moments(job: Job) -> TaskResult:
    """Report the features' mean, shape (features,), and their mean square length."""
    features = job.frozen.features()[: len(job.train_set)].cpu().double()
    return job.result(
        {}, mean=features.mean(dim=0).numpy(), square=features.square().sum(dim=1).mean().item()
    )


class _Probe(Learner):
    module: nn.Linear

    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.module(batch["features"]), batch["labels"], reduction="none")


def probe(job: Job) -> TaskResult:
    """Train the last layer by cross-entropy. It is sent back for raw features either way."""
    features = job.frozen.features()
    shape = features.shape[1], len(job.order.model.classes)
    head = job.learner(lambda: _Probe(job.models.empty(lambda: nn.Linear(*shape))), "head").module
    options = job.options(ProbeOptions)
    if standardised := options.centre is not None:
        centre, scale = features.new_tensor(options.centre), features.new_tensor(options.scale)
        features = (features - centre) / scale
        adapt_to_standardised(head, centre, scale)
    means = job.fit({"features": features, "labels": job.train_set.all_labels()})
    if standardised:
        adapt_to_raw(head, centre, scale)
    return job.result({"head": head}, **means)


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
    if run.model.type == "pretrained" and not has_stage1:
        # The features suit other images' statistics, and these would undo them and any probe.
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
