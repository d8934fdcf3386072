"""FedCorr's tasks. A site keeps its corrected labels, and after its turn its losses too."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from client_app.job import Job
from fedltf_core.hardware import moved
from fedltf_core.label_noise.intrinsic_dimension import FEWEST_POINTS, mean_dimension
from fedltf_core.label_noise.mixtures import upper_group
from fedltf_core.label_noise.selectors import relabelled
from fedltf_core.losses.mixup import mixup_loss
from fedltf_core.losses.proximal import ParameterDistance
from fedltf_core.settings.phases import (
    FedCorrFinetuneSettings,
    FedCorrPreprocessSettings,
    MixupSettings,
)
from fedltf_core.wire.protocol import Report
from fedltf_core.wire.weights import Weights


def take_turn(job: Job) -> Report:
    """Train, held nearer the global model the noisier the site, and measure the result."""
    estimate = job.order.options["noise_estimate"]
    assert isinstance(estimate, float)
    network, labels = job.received(), _labels(job, job.remembered())
    loss = _train(job, network, labels, job.phase(FedCorrPreprocessSettings).proximal * estimate)
    logits = job.outputs(network)
    _keep(job, labels=labels, losses=cross_entropy(logits, labels, reduction="none"))
    measurable = len(labels) >= FEWEST_POINTS
    dimension = mean_dimension(logits.softmax(dim=1)) if measurable else -1
    return job.report({"network": network}, loss=loss, dimension=dimension)


def relabel_worst(job: Job) -> Report:
    """Estimate the site's noise from its last turn's losses, and correct the largest of them."""
    settings, state = job.phase(FedCorrPreprocessSettings), job.remembered()
    labels, logits = _labels(job, state), job.outputs(job.received())
    if state and "losses" in state:
        losses = torch.from_numpy(state["losses"])
    else:
        losses = cross_entropy(logits, labels, reduction="none").cpu()
    doubted = int(upper_group(losses.numpy(), job.seed("mixture")).sum())
    count = math.floor(round(settings.relabel_share * doubted, 9))
    worst = losses.argsort(descending=True, stable=True)[:count]
    labels[worst] = relabelled(logits[worst], labels[worst], above=settings.relabel_above)
    _keep(job, labels=labels)
    return job.report({}, noise_estimate=doubted / len(labels))


def relabel_all(job: Job) -> Report:
    above, logits = job.phase(FedCorrFinetuneSettings).relabel_above, job.outputs(job.received())
    _keep(job, labels=relabelled(logits, _labels(job, job.remembered()), above=above))
    return job.report({})


def train_on_corrected(job: Job) -> Report:
    network, labels = job.received(), _labels(job, job.remembered())
    loss = _train(job, network, labels)
    _keep(job, labels=labels)
    changed = (labels != job.given_labels()).float().mean().item()
    return job.report({"network": network}, loss=loss, relabelled=changed)


def _train(job: Job, network: nn.Module, labels: Tensor, proximal: float = 0.0) -> float:
    concentration, draws = job.phase(MixupSettings).mixup, np.random.default_rng(job.seed("mixup"))
    drift = ParameterDistance(network) if proximal else None

    def batch_loss(rows: Tensor) -> Tensor:
        share = float(draws.beta(concentration, concentration)) if concentration else 1.0
        pixels = job.pixels(rows)
        partners = moved(torch.from_numpy(draws.permutation(len(rows))), rows.device)
        logits = job.hardware.forward(network, torch.lerp(pixels[partners], pixels, share))
        losses = mixup_loss(logits, labels[rows], labels[rows[partners]], share=share)
        return losses + proximal * drift.norm() if drift else losses

    return job.train(network, batch_loss)


def _labels(job: Job, state: Weights | None) -> Tensor:
    if not state or "labels" not in state:  # The phase before may be of another method.
        return job.given_labels()
    return torch.tensor(state["labels"], device=job.hardware.device)


def _keep(job: Job, **state: Tensor) -> None:
    job.remember({name: values.cpu().numpy() for name, values in state.items()})
