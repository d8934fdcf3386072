"""A site's part in the closed-form probe, and in learning the noise from it."""

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.policy import in_large_class
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.label_noise.rare_classes import rare_classes
from fedltf_core.label_noise.transition_matrix import LOGIT_SCALES, site_transition_matrix
from fedltf_core.label_noise.votes import VoteCounts
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.training.ridge import RidgeFit, RidgeSums, leave_one_out
from fedltf_core.wire.options import CrossValidationOptions, LeaveOneOutOptions
from fedltf_core.wire.protocol import Report

_LOWEST_PRIOR_SHIFT = -2.5


def send_sums(job: Job) -> Report:
    """Report XᵀX, XᵀY and the label counts."""
    rows, classes = _shared_rows(job), len(job.order.model.classes)
    sums = RidgeSums.of(job.frozen.features()[rows], job.train_set.labels(rows), classes)
    return job.report({}, **sums.as_statistics())


def cross_validate(job: Job) -> Report:
    """Report each strength's leave-one-out agreement. The images' leverages stay here."""
    rows, features = _shared_rows(job), job.frozen.features()
    options, classes = job.options(CrossValidationOptions), len(job.order.model.classes)
    fit = job.models.load(lambda: RidgeFit(features.shape[1], classes), job.models.weights["fit"])
    leverages, agreement = fit.cross_validate(
        features[rows],
        job.train_set.labels(rows),
        features.new_tensor(options.strengths),
        weight=options.weight,
    )
    job.state.save({"leverages": leverages.cpu().numpy()})
    return job.report({}, agreement=agreement.cpu().numpy())


def count_votes(job: Job) -> Report:
    """Report the votes for the transition matrix, and the summed loss at each logit scale."""
    rows = _shared_rows(job)
    probe, scores = _held_out_scores(job)
    scores, labels = scores[rows], job.data.labels[rows]
    transition_matrix = _transition_matrix(job, probe, scores, labels)
    loss_sums = [
        forward_corrected_loss(scale * scores, labels, transition_matrix).sum().item()
        for scale in LOGIT_SCALES
    ]
    votes = VoteCounts.of(scores, labels, min_images=job.min_images)
    return job.report({}, **votes.as_statistics(), loss_sums=loss_sums)


def keep_estimate(job: Job) -> Report:
    """Keep the finished probe's estimate of each image's class. Only a mean loss is reported."""
    probe, scores = _held_out_scores(job)
    logits, labels = probe.logit_scale * scores, job.data.labels[: len(job.train_set)]
    trained = logits[: len(labels)]
    transition_matrix = _transition_matrix(job, probe, trained, labels)
    rare = rare_classes(probe.predicted_counts, probe.label_counts)
    ProbeEstimate.of(
        logits,
        labels,
        transition_matrix,
        rare=rare,
        prior_shift=_prior_shift(probe, trained) * ~rare,
        scores_labels=job.phase(RidgeSettings).learn_noise and bool(probe.label_counts.any()),
    ).save(job.folder)
    loss = forward_corrected_loss(trained, labels, transition_matrix).mean().item()
    return job.report({}, loss=loss)


def _shared_rows(job: Job) -> Tensor:
    """Leave out a class with too few images altogether, or the total would give its sum away."""
    labels = job.data.labels[: len(job.train_set)]
    return in_large_class(labels, job.min_images).nonzero()[:, 0]


@torch.no_grad()
def _held_out_scores(job: Job) -> tuple[NoiseAwareProbe, Tensor]:
    """Return the probe, and corrected scores (images, classes) that no image's own label shaped."""
    features, classes = job.frozen.features(), len(job.order.model.classes)
    probe = job.models.load(
        lambda: NoiseAwareProbe(features.shape[1], classes), job.models.weights["probe"]
    )
    scores, rows = probe.layer(features).cpu(), _shared_rows(job)
    options = job.options(LeaveOneOutOptions)
    leverage = torch.tensor(options.mean_leverage).expand(len(rows))
    validated = job.order.state_rounds[-1:] == [options.validated_in]
    if validated and (kept := job.state.load()) and len(kept["leverages"]) == len(rows):
        leverage = torch.from_numpy(kept["leverages"])[:, options.strength_index]
    scores[rows] = leave_one_out(scores[rows], job.data.labels[rows], leverage)
    return probe.cpu(), scores @ probe.correction


def _transition_matrix(job: Job, probe: NoiseAwareProbe, scores: Tensor, labels: Tensor) -> Tensor:
    if not job.phase(RidgeSettings).learn_noise:
        return probe.transition_matrix
    rare = rare_classes(probe.predicted_counts, probe.label_counts)
    return site_transition_matrix(scores, labels, prior=probe.transition_matrix, rare=rare)


def _prior_shift(probe: NoiseAwareProbe, logits: Tensor) -> Tensor:
    """Return the log of how much commoner each class is here than in the federation."""
    classes = logits.shape[1]
    everywhere = (probe.predicted_counts + 1) / (probe.predicted_counts + 1).sum()
    here = logits.argmax(dim=1).bincount(minlength=classes) + classes * everywhere
    return (here / here.sum() / everywhere).log().clamp_min(_LOWEST_PRIOR_SHIFT)
