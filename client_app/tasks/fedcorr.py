"""FedCorr's tasks. A site keeps its corrected labels, and after its turn its losses too."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.hardware import to_device
from fedltf_core.label_noise import FEWEST_POINTS, gmm_upper_component, mean_lid, relabelled
from fedltf_core.losses import ParameterDistance, mixup_loss
from fedltf_core.settings.phases import (
    FedCorrFinetuneSettings,
    FedCorrPreprocessSettings,
    MixupSettings,
)
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import FedCorrOptions, TaskResult
from fedltf_core.wire.weights import Weights


def train_and_measure_lid(job: Job) -> TaskResult:
    """Train, held nearer the global model the noisier the site, and report the predictions' LID."""
    estimate = job.options(FedCorrOptions).noise_estimate
    network, labels = job.models.network(), _labels(job, job.state.load())
    loss = _train(job, network, labels, job.phase(FedCorrPreprocessSettings).proximal * estimate)
    logits = job.train_set.outputs(network)
    _save(job, labels=labels, losses=cross_entropy(logits, labels, reduction="none"))
    measurable = len(labels) >= FEWEST_POINTS
    dimension = mean_lid(logits.softmax(dim=1)) if measurable else -1
    return job.result({"network": network}, loss=loss, dimension=dimension)


def relabel_worst(job: Job) -> TaskResult:
    """Estimate the site's noise from its last turn's losses, and correct the largest of them."""
    settings, state = job.phase(FedCorrPreprocessSettings), job.state.load()
    labels, logits = _labels(job, state), job.train_set.outputs(job.models.network())
    if state and "losses" in state:
        losses = torch.from_numpy(state["losses"])
    else:
        losses = cross_entropy(logits, labels, reduction="none").cpu()
    unreviewed = (~job.train_set.reviewed).nonzero()[:, 0].cpu()
    losses = losses[unreviewed]
    doubted = int(gmm_upper_component(losses.numpy(), job.seed("mixture")).sum())
    count = math.floor(round(settings.relabel_share * doubted, 9))
    worst = unreviewed[losses.argsort(descending=True, stable=True)[:count]]
    labels[worst] = relabelled(logits[worst], labels[worst], above=settings.relabel_above)
    _save(job, labels=labels)
    return job.result({}, noise_estimate=doubted / len(labels))


def relabel_all(job: Job) -> TaskResult:
    """Replace every label by the clean sites' model's prediction, where that is confident."""
    above, logits = (
        job.phase(FedCorrFinetuneSettings).relabel_above,
        job.train_set.outputs(job.models.network()),
    )
    labels = relabelled(logits, _labels(job, job.state.load()), above=above)
    _save(job, labels=job.train_set.keep_reviewed(labels))
    return job.result({})


def train_on_corrected(job: Job) -> TaskResult:
    """Train on the corrected labels, and report the share that differs from the given ones."""
    network, labels = job.models.network(), _labels(job, job.state.load())
    loss = _train(job, network, labels)
    _save(job, labels=labels)
    changed = (labels != job.train_set.all_labels()).float().mean().item()
    return job.result({"network": network}, loss=loss, relabelled=changed)


def _train(job: Job, network: nn.Module, labels: Tensor, proximal: float = 0.0) -> float:
    """Train with mixup. `proximal` weighs the distance from the global model."""
    concentration, draws = job.phase(MixupSettings).mixup, np.random.default_rng(job.seed("mixup"))
    distance = ParameterDistance(network) if proximal else None

    def batch_loss(rows: Tensor) -> Tensor:
        share = float(draws.beta(concentration, concentration)) if concentration else 1.0
        pixels = job.train_set.pixels(rows)
        permutation = to_device(torch.from_numpy(draws.permutation(len(rows))), rows.device)
        logits = job.hardware.forward(network, torch.lerp(pixels[permutation], pixels, share))
        losses = mixup_loss(logits, labels[rows], labels[rows[permutation]], lam=share)
        return losses + proximal * distance.norm() if distance else losses

    return job.train(RowLearner(network, batch_loss))


def _labels(job: Job, state: Weights | None) -> Tensor:
    if not state or "labels" not in state:  # The phase before may be of another method.
        return job.train_set.all_labels()
    return torch.tensor(state["labels"], device=job.hardware.device)


def _save(job: Job, **state: Tensor) -> None:
    job.state.save({name: values.cpu().numpy() for name, values in state.items()})
