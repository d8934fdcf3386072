"""A site's part in fedltf_plus: answer the probe, then fine-tune through the transition matrix."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout

from client_app.job import Job
from client_app.tasks.scoring import fold_logits, least_reported
from fedltf_core.errors import DataError
from fedltf_core.hardware import Hardware
from fedltf_core.losses import forward_corrected_loss
from fedltf_core.models import Network
from fedltf_core.models.backbones import TrainingCrop
from fedltf_core.models.pretrained.blocks import split_network
from fedltf_core.models.wavelets import Wavelets
from fedltf_core.probe.alone import estimate_by_model, scoring_features
from fedltf_core.probe.noise import posterior
from fedltf_core.probe.site import Estimate
from fedltf_core.settings.phases import CorrectedSettings, RidgeSettings
from fedltf_core.training.learner import (
    Batch,
    Learner,
    Rows,
    blended,
    blended_loss,
    training_mode,
    viewed,
)
from fedltf_core.training.loop import layer_decay_factors
from fedltf_core.wire.protocol import TaskResult

QUESTIONS = ("moments", "gradient", "calibration", "noise")
_MOST_CACHED_BYTES = 2**30  # A site reads the early layers' outputs whole, in every round.
_MOST_SHARE_OF_FREE_DISK = 0.1  # Simulated sites share a disk, and checkpoints need it too.


@torch.no_grad()
def answer_probe(job: Job) -> TaskResult:
    """Report the sums that the task names. The site's estimate stays in its folder."""
    name, settings = job.order.task.removeprefix("ridge_"), job.phase(RidgeSettings)
    site = job.summing_site(job.frozen.features())
    site.estimate = job.folder.estimate()
    site.learn_noise, site.own_noise = settings.learn_noise, settings.weigh_sites
    sums = site.answer_arrays(name, job.models.tensors("question"))
    if name == "noise" and site.estimate:
        job.folder.keep_estimate(site.estimate)
    return job.result({}, **{key: values.numpy() for key, values in sums.items()})


def count_fold_scores(job: Job) -> TaskResult:
    """Report the curves of the labels in the sums, from which each finding gets its threshold."""
    estimate, rows = job.folder.estimate(), job.summing_site(torch.empty(len(job.data), 0)).rows
    if estimate is None:
        raise DataError("it has lost the probe's estimate. Resume the run, which fits it again")
    logits, labels = fold_logits(job, estimate)[rows], job.data.labels[rows]
    return job.result(
        {}, curves=job.target.curves(logits, labels, None, least_reported(job)).counts
    )


@torch.no_grad()
def score_as_new_site(job: Job) -> TaskResult:
    """Report the share of its labels that the layer which never saw this site agrees with."""
    layer, labels = job.models.tensors("layer"), job.data.labels
    predicted = (job.frozen.features().cpu() @ layer["weight"].T + layer["bias"]).argmax(dim=1)
    return job.result({}, agreement=float((predicted == labels)[labels >= 0].double().mean()))


class _Corrected(Learner):
    """The learner of the corrected fine-tuning.

    Its `module` is all of `network` or, with `blocks`, the last ones. `early` learns nothing.
    """

    def __init__(self, network: Network, settings: CorrectedSettings, hardware: Hardware) -> None:
        self.network, self._body = network, network.backbone
        self.early: nn.Module | None = None
        trained: nn.Module = network
        layers = list(network.backbone.children())
        if settings.blocks:
            self.early, trained = split_network(network.eval(), settings.blocks)
            self._body = trained[0]
        elif (
            isinstance(layers[0], Wavelets) and hardware.device.type == "cpu" and not settings.mixup
        ):
            # On a CPU they take a third of a step.
            self.early, self._body = layers[0], nn.Sequential(*layers[1:])
        super().__init__(trained)
        self._settings, self._hardware = settings, hardware
        self.lr_factors = layer_decay_factors(trained, settings.layer_decay)
        if settings.freeze_batch_norm:
            self.freeze_batch_norm()

    @contextmanager
    def training(self) -> Iterator[None]:
        """A protocol's crop is random in training, even where it is among the frozen layers."""
        crops = nn.ModuleList(x for x in self.network.modules() if isinstance(x, TrainingCrop))
        with super().training(), training_mode(crops):
            yield

    def loss(self, batch: Batch) -> Tensor:
        features = self._hardware.forward(self._body, blended(self._inputs(batch), batch))
        logits = self.network.head(dropout(features, self._settings.dropout)) + batch["offsets"]
        return blended_loss(self._of_logits, logits, batch)

    def _inputs(self, batch: Batch) -> Tensor:
        if "early_outputs" in batch:
            return batch["early_outputs"]
        pixels = viewed(self._hardware.pixels(batch["images"]), batch)
        if self.early is None:
            return pixels
        with torch.no_grad():
            return self._hardware.forward(self.early, pixels)

    def _of_logits(self, logits: Tensor, batch: Batch) -> Tensor:
        student = logits - batch["student_offsets"]
        distilled = cross_entropy(student, batch["targets"], reduction="none")
        corrected = forward_corrected_loss(
            logits, batch["labels"], batch["transition_matrix"], batch["certain"]
        )
        return batch["alpha"] * corrected + batch["beta"] * distilled


def train_corrected(job: Job) -> TaskResult:
    """Minimise alpha * the forward-corrected loss + beta * CE against each image's posterior."""
    settings, models = job.phase(CorrectedSettings), job.models
    sent = "last" if settings.blocks else "network"
    learner = job.learner(
        lambda: _Corrected(models.empty(models.new_network), settings, job.hardware), sent
    )
    if learner.early is not None and settings.blocks:
        job.frozen.load_into(learner.early, "early")
    estimate = job.folder.estimate() or _estimate_from(learner.network, job)
    # Logit adjustment (Menon et al., 2021): the site's mix takes the place of the model's own.
    offsets = (len(estimate.mix) * estimate.mix).log() - estimate.log_prior
    probes = job.order.settings.phases_of(RidgeSettings).values()
    certain = job.data.probe_labels[: len(job.train_set)].certain(
        estimate.scored, learn_noise=all(probe.learn_noise for probe in probes)
    )
    means = job.fit(
        rows={
            **_input_rows(learner, job),
            "labels": job.train_set.all_labels(),
            "targets": job.hardware.move(_targets(estimate, certain, job)),
            "certain": job.hardware.move(certain),
        },
        constants={
            "transition_matrix": estimate.transition_matrix,
            "offsets": offsets,
            "student_offsets": offsets if estimate.has_rare_class else torch.zeros_like(offsets),
            **_loss_weights(settings, estimate),
        },
        draw=job.augmentation(),
    )
    return job.result({sent: learner.module}, **means)


def _loss_weights(settings: CorrectedSettings, estimate: Estimate) -> dict[str, Tensor]:
    alpha, beta = settings.alpha, settings.beta
    if settings.refresh and not estimate.has_rare_class:
        # CE against the posterior of a step's own logits has the forward correction's gradient.
        alpha, beta = alpha + beta, 0
    return {"alpha": torch.tensor(float(alpha)), "beta": torch.tensor(float(beta))}


def _input_rows(learner: _Corrected, job: Job) -> dict[str, Rows]:
    """Run the frozen layers only once in the phase, if every epoch shows them the same images."""
    is_varied = job.phase(CorrectedSettings).augment.is_on or job.order.model.crop
    if learner.early is None or is_varied:
        return {"images": job.images()}
    one = job.hardware.outputs(learner.early, job.data.subset(torch.arange(1)))
    if (needed := len(job.data) * one.nbytes) > _MOST_CACHED_BYTES:
        return {"images": job.images()}
    # Without room they are computed in every round, so that a full disk changes no bit.
    keep = needed <= _MOST_SHARE_OF_FREE_DISK * shutil.disk_usage(job.folder.root).free
    key = job.frozen.digests.get("early", "wavelets")
    return {"early_outputs": job.frozen.outputs_of(learner.early, key, keep=keep)}


def _targets(estimate: Estimate, certain: Tensor, job: Job) -> Tensor:
    """Return what is distilled, on the CPU, shape (images, classes)."""
    labels, logits = job.data.probe_labels[: len(certain)], estimate.logits[: len(certain)]
    if estimate.has_rare_class:
        # A network learns a rare class's few images by heart, and then ceases to predict it. The
        # probe's balanced probabilities for all the other images hold the boundary in place.
        targets, certain = logits.softmax(dim=1), ~estimate.scored[labels.given]
    else:
        logits = labels.pooled(logits)[0] + estimate.mix.log()
        targets = posterior(logits, labels.votes, estimate.transition_matrix)
    targets[certain] = 0
    targets[certain.nonzero()[:, 0], labels.given[certain]] = 1
    return targets


@torch.no_grad()
def _estimate_from(network: Network, job: Job) -> Estimate:
    """Stand in for the probe's estimate, at a site that missed the probe or lost its folder."""
    job.notes.append("it lacks the probe's estimate of its labels, and takes the network's")
    features = scoring_features(network.backbone, job.data.pixels, job.hardware, label_free=False)
    logits = network.head(features.to(job.hardware.device)).cpu()
    trained_on = len(job.train_set) * job.order.settings.partition.sites  # It knows no better.
    estimate = estimate_by_model(job.probe_site(features), logits, trained_on=trained_on)
    job.folder.keep_estimate(estimate)
    return estimate
