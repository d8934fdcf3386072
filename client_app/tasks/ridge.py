"""A site's part in the closed-form probe, and in learning the noise from it."""

import math

import torch
from torch import Tensor

from client_app.job import Job
from client_app.site.policy import in_large_class
from client_app.site.probe_estimate import ProbeEstimate
from fedltf_core.chunks import by_rows
from fedltf_core.label_noise.noise_model import fit_noise_model, log_class_shares
from fedltf_core.label_noise.rare_classes import (
    cap_rare_class_noise,
    label_frequencies,
    rare_classes,
)
from fedltf_core.label_noise.reviewed_labels import Reviewed
from fedltf_core.label_noise.transition_matrix import LOGIT_SCALES, site_transition_matrix
from fedltf_core.label_noise.votes import VoteCounts
from fedltf_core.losses.forward_correction import forward_corrected_loss
from fedltf_core.models.probe import NoiseAwareProbe
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.training.balance import SCALE_FACTORS, HeldOutSums, label_trust
from fedltf_core.training.ridge import RidgeFit, RidgeSums, leave_one_out
from fedltf_core.wire.options import (
    CrossValidationOptions,
    LeaveOneOutOptions,
    RidgeOptions,
)
from fedltf_core.wire.protocol import Report

_LOWEST_PRIOR_SHIFT = -2.5


def count_labels(job: Job) -> Report:
    """Report how many images of each label will be in the sums, and the weight that reviews add."""
    rows, classes = _shared_rows(job), len(job.order.model.classes)
    labels, added = job.data.labels[rows], job.data.reviewed[rows].weights() - 1
    return job.report(
        {},
        labels=labels.bincount(minlength=classes).numpy(),
        added=labels.bincount(added, classes).numpy(),
    )


def send_sums(job: Job) -> Report:
    """Report XᵀX, XᵀY and the label counts, all weighted.

    `added` is the part of those counts that reviews add, and `reviewed` their images' weight.
    """
    rows, classes = _shared_rows(job), len(job.order.model.classes)
    weights, reviewed = _image_weights(job), job.data.reviewed[rows]
    sums = RidgeSums.of(job.frozen.features()[rows], job.train_set.labels(rows), classes, weights)
    added = weights.cpu().double() * (1 - 1 / _review_weights(job).double())
    return job.report(
        {},
        **sums.as_statistics(),
        added=job.data.labels[rows].bincount(added, classes).numpy(),
        reviewed=weights.cpu()[reviewed.mask].sum().item(),
    )


def cross_validate(job: Job) -> Report:
    """Report each strength's leave-one-out agreement. The images' leverages stay here."""
    rows, options = _shared_rows(job), job.options(CrossValidationOptions)
    features = job.frozen.features()[rows]
    leverages, agreement = _received_fit(job, features).cross_validate(
        features,
        job.train_set.labels(rows),
        features.new_tensor(options.strengths),
        weight=options.weight,
        image_weights=_image_weights(job),
    )
    job.state.save({"leverages": leverages.cpu().numpy()})
    return job.report({}, agreement=agreement.cpu().numpy())


def cross_validate_balanced(job: Job) -> Report:
    """Report each strength's weighted leave-one-out errors. The images' leverages stay here."""
    rows, options = _shared_rows(job), job.options(CrossValidationOptions)
    features = job.frozen.features()[rows]
    leverages, sums = HeldOutSums.of(
        _received_fit(job, features),
        features,
        job.train_set.labels(rows),
        features.new_tensor(options.strengths),
        options.weight * _image_weights(job),
    )
    job.state.save({"leverages": leverages.cpu().numpy()})
    return job.report({}, **sums.as_statistics())


def keep_trust(job: Job) -> Report:
    """Keep the probability that each label is right, and report its sum for each label."""
    rows = _shared_rows(job)
    probe, scores = _held_out_scores(job)
    labels, logits = job.data.labels[rows], probe.logit_scale * scores[rows]
    trust = label_trust(logits, labels, min_images=job.min_images, reviewed=job.data.reviewed[rows])
    job.state.save({"trust": trust.numpy()})
    return job.report(
        {}, labels=labels.bincount(trust * _review_weights(job), scores.shape[1]).numpy()
    )


def try_logit_scales(job: Job) -> Report:
    """Report a balanced probe's summed loss at each multiple of its logit scale."""
    rows = _shared_rows(job)
    probe, scores = _held_out_scores(job)
    logits, labels = probe.logit_scale * scores[rows], job.data.labels[rows]
    transition_matrix, mix = _balanced_noise(
        job, logits, labels, reviewed := job.data.reviewed[rows]
    )
    loss_sums = [
        _losses(factor * logits + mix, labels, reviewed, transition_matrix).sum().item()
        for factor in SCALE_FACTORS
    ]
    return job.report({}, loss_sums=loss_sums)


def count_votes(job: Job) -> Report:
    """Report the votes for the transition matrix, and the summed loss at each logit scale."""
    rows = _shared_rows(job)
    probe, scores = _held_out_scores(job)
    scores, labels, reviewed = scores[rows], job.data.labels[rows], job.data.reviewed[rows]
    transition_matrix = _transition_matrix(job, probe, scores, reviewed)
    loss_sums = [
        _losses(scale * scores, labels, reviewed, transition_matrix).sum().item()
        for scale in LOGIT_SCALES
    ]
    votes = VoteCounts.of(*reviewed.with_labels_before(scores), min_images=job.min_images)
    return job.report({}, **votes.as_statistics(), loss_sums=loss_sums)


def keep_estimate(job: Job) -> Report:
    """Keep the finished probe's estimate of each image's class. Only a mean loss is reported."""
    probe, scores = _held_out_scores(job)
    logits, labels = probe.logit_scale * scores, job.data.labels[: len(job.train_set)]
    trained, reviewed = logits[: len(labels)], job.data.reviewed[: len(labels)]
    if balanced := job.options(LeaveOneOutOptions).balance is not None:
        rare = probe.label_counts <= 0  # It finds every class that it was shown.
        transition_matrix, shift = _balanced_noise(job, trained, labels, reviewed)
        shares = label_frequencies(labels, len(rare)).double()
        transition_matrix = cap_rare_class_noise(
            transition_matrix.double(), rare, shares=shares
        ).float()
        trained = trained + shift
    else:
        rare = rare_classes(probe.predicted_counts, probe.label_counts)
        transition_matrix = _transition_matrix(job, probe, trained, reviewed)
        shift = _prior_shift(probe, trained)
    ProbeEstimate.of(
        logits,
        labels,
        transition_matrix,
        rare=rare,
        prior_shift=shift * ~rare,
        scores_labels=job.phase(RidgeSettings).learn_noise and bool(probe.label_counts.any()),
        balanced=balanced,
    ).save(job.folder)
    loss = _losses(trained, labels, reviewed, transition_matrix).mean().item()
    return job.report({}, loss=loss)


def _losses(
    logits: Tensor, labels: Tensor, reviewed: Reviewed, transition_matrix: Tensor
) -> Tensor:
    def of_rows(logits: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        return forward_corrected_loss(logits, labels, transition_matrix, mask)

    return by_rows(of_rows, logits, labels, reviewed.mask)


def _shared_rows(job: Job) -> Tensor:
    """Leave out a class with too few images altogether, or the total would give its sum away."""
    labels = job.data.labels[: len(job.train_set)]
    return in_large_class(labels, job.min_images).nonzero()[:, 0]


def _received_fit(job: Job, features: Tensor) -> RidgeFit:
    classes = len(job.order.model.classes)
    return job.models.load(lambda: RidgeFit(features.shape[1], classes), job.models.weights["fit"])


def _kept(job: Job, name: str, round_number: int) -> Tensor | None:
    """Return what that round kept for each shared image; None if the site missed it."""
    state = job.state.load() if job.order.state_rounds[-1:] == [round_number] else None
    fits = state and len(state[name]) == len(_shared_rows(job))
    return torch.from_numpy(state[name]) if state and fits else None


def _review_weights(job: Job) -> Tensor:
    return job.data.reviewed[_shared_rows(job)].weights(job.options(RidgeOptions).site_weight)


def _image_weights(job: Job) -> Tensor:
    """Return the shared images' weights, on the device. Without its trust, a site trusts all."""
    weights = _review_weights(job)
    if balance := job.options(RidgeOptions).balance:
        weights *= torch.tensor(balance.class_weights)[job.data.labels[_shared_rows(job)]]
        if (trust := _kept(job, "trust", balance.trusted_in)) is not None:
            weights *= trust
    return weights.to(job.hardware.device)


def _balanced_noise(
    job: Job, logits: Tensor, labels: Tensor, reviewed: Reviewed
) -> tuple[Tensor, Tensor]:
    """Return the site's T, and the log of how much commoner each class is than in an even mix."""
    classes = logits.shape[1]
    transition_matrix, counts = torch.eye(classes), labels.bincount(minlength=classes)
    if job.phase(RidgeSettings).learn_noise:
        model = fit_noise_model(logits, reviewed.labels_before)
        transition_matrix = model.transition_matrix
        counts = reviewed.with_answers(model.probs(labels), labels).sum(dim=0)
    return transition_matrix, log_class_shares(counts) + math.log(classes)


@torch.no_grad()
def _held_out_scores(job: Job) -> tuple[NoiseAwareProbe, Tensor]:
    """Return the probe, and corrected scores (images, classes) that no image's own label shaped."""
    features, classes = job.frozen.features(), len(job.order.model.classes)
    probe = job.models.load(
        lambda: NoiseAwareProbe(features.shape[1], classes), job.models.weights["probe"]
    )
    scores, rows = probe.layer(features).cpu(), _shared_rows(job)
    options = job.options(LeaveOneOutOptions)
    if (leverages := _kept(job, "leverages", options.validated_in)) is not None:
        leverage = leverages[:, options.strength_index]
    else:
        leverage = options.mean_leverage * _image_weights(job).cpu()
    scores[rows] = leave_one_out(scores[rows], job.data.labels[rows], leverage)
    return probe.cpu(), scores @ probe.correction


def _transition_matrix(
    job: Job, probe: NoiseAwareProbe, scores: Tensor, reviewed: Reviewed
) -> Tensor:
    if not job.phase(RidgeSettings).learn_noise:
        return probe.transition_matrix
    rare = rare_classes(probe.predicted_counts, probe.label_counts)
    scores, labels = reviewed.with_labels_before(scores)
    return site_transition_matrix(scores, labels, prior=probe.transition_matrix, rare=rare)


def _prior_shift(probe: NoiseAwareProbe, logits: Tensor) -> Tensor:
    """Return the log of how much commoner each class is here than in the federation."""
    classes = logits.shape[1]
    everywhere = (probe.predicted_counts + 1) / (probe.predicted_counts + 1).sum()
    here = logits.argmax(dim=1).bincount(minlength=classes) + classes * everywhere
    return (here / here.sum() / everywhere).log().clamp_min(_LOWEST_PRIOR_SHIFT)
