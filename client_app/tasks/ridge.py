"""A site's part in the closed-form probe, and in learning the noise from it."""

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.transition_matrix import (
    SHARPNESSES,
    Tally,
    floor_rare_class_probs,
    rare_class_logit_adjustment,
    rare_classes,
    site_transition_matrix,
)
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.training.ridge import RidgeFit, Sums, left_out
from fedltf_core.wire.protocol import Report

_LOWEST_OFFSET = -2.5


def send_sums(job: Job) -> Report:
    rows = _told_rows(job)
    sums = Sums.of(_features(job)[rows], job.labels(rows), len(job.order.model.classes))
    return job.report({}, **sums.as_statistics())


def try_strengths(job: Job) -> Report:
    rows, features = _told_rows(job), _features(job)
    classes, weight = len(job.order.model.classes), job.order.options["weight"]
    assert isinstance(weight, int | float)
    fit = job.loaded(lambda: RidgeFit(features.shape[1], classes), job.models["fit"])
    strengths = features.new_tensor(job.order.options["strengths"])
    leverages, agreement = fit.trial(features[rows], job.labels(rows), strengths, weight=weight)
    job.remember({"leverages": leverages.cpu().numpy()})
    return job.report({}, agreement=agreement.cpu().numpy())


def tally_confusion(job: Job) -> Report:
    rows = _told_rows(job)
    probe, scores = _held_out_scores(job)
    scores, labels = scores[rows], job.data.labels[rows]
    confusion = _site_transition_matrix(job, probe, scores, labels)
    surprises = [
        forward_corrected_loss(sharp * scores, labels, confusion).sum().item()
        for sharp in SHARPNESSES
    ]
    tally = Tally.of(scores, labels, min_images=job.min_images)
    return job.report({}, **tally.as_statistics(), surprises=surprises)


def form_opinion(job: Job) -> Report:
    probe, scores = _held_out_scores(job)
    logits, labels = probe.sharpness * scores, job.data.labels[: job.images]
    trained = logits[: job.images]
    confusion = _site_transition_matrix(job, probe, trained, labels)
    learnt = job.phase(RidgeSettings).learn_noise and bool(probe.label_counts.any())
    unfound, mix = rare_classes(probe.predicted, probe.label_counts), _offsets(probe, trained)
    logits, offsets = (
        floor_rare_class_probs(unfound, logits, labels) + mix,
        mix + rare_class_logit_adjustment(unfound, labels),
    )
    ProbeEstimate(logits, offsets, confusion, can_judge=learnt).keep(job.folder)
    return job.report({}, loss=forward_corrected_loss(trained, labels, confusion).mean().item())


def _features(job: Job) -> Tensor:
    return job.frozen_outputs("encoder", job.backbone)


def _told_rows(job: Job) -> Tensor:
    """Leave out a class with too few images altogether, or the total would give its sum away."""
    return job.common_enough(job.data.labels[: job.images]).nonzero()[:, 0]


@torch.no_grad()
def _held_out_scores(job: Job) -> tuple[NoiseAwareProbe, Tensor]:
    """Return the probe, and for every image corrected scores that its label had no part in."""
    features, classes = _features(job), len(job.order.model.classes)
    probe = job.loaded(lambda: NoiseAwareProbe(features.shape[1], classes), job.models["probe"])
    scores, rows, options = probe.layer(features).cpu(), _told_rows(job), job.order.options
    # A site that missed the latest trial makes do with the mean leverage.
    leverage = torch.tensor(options["leverage"]).expand(len(rows))
    tried = job.order.state_rounds[-1:] == [options["trial"]]
    if tried and (kept := job.remembered()) and len(kept["leverages"]) == len(rows):
        assert isinstance(options["strength"], int)
        leverage = torch.from_numpy(kept["leverages"])[:, options["strength"]]
    scores[rows] = left_out(scores[rows], job.data.labels[rows], leverage)
    return probe.cpu(), scores @ probe.correction


def _site_transition_matrix(
    job: Job, probe: NoiseAwareProbe, scores: Tensor, labels: Tensor
) -> Tensor:
    if not job.phase(RidgeSettings).learn_noise:
        return probe.confusion
    unfound = rare_classes(probe.predicted, probe.label_counts)
    return site_transition_matrix(scores, labels, towards=probe.confusion, unfound=unfound)


def _offsets(probe: NoiseAwareProbe, logits: Tensor) -> Tensor:
    """Return the log of how much commoner each class is here than in the federation."""
    classes = logits.shape[1]
    usual = (probe.predicted + 1) / (probe.predicted + 1).sum()
    here = logits.argmax(dim=1).bincount(minlength=classes) + classes * usual
    offsets = (here / here.sum() / usual).log().clamp_min(_LOWEST_OFFSET)
    return offsets * ~rare_classes(probe.predicted, probe.label_counts)
