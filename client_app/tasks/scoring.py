"""Score models against the site's given labels. None of these tasks changes the shared model."""

import math
from contextlib import suppress
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from client_app.job import Job
from fedltf_core.errors import DataError
from fedltf_core.metrics import ClassCounts, confidence_histogram, stratum
from fedltf_core.probe.alone import fit_alone
from fedltf_core.probe.folds import in_large_cell
from fedltf_core.probe.site import FEWEST_IN_CELL, Estimate
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.wire.options import AgreementOptions, AloneOptions, HoldoutOptions
from fedltf_core.wire.protocol import Report


def score_holdout(job: Job) -> Report:
    """Report how the shared model agrees with labels that it has not seen.

    That is by class and by confidence, and in all for the labels as they were before any review.
    """
    rows, data = reported_rows(job), job.data
    if len(rows) < len(scored_rows(job)):
        job.notes.append(
            f"its held-out score leaves out the classes with under {job.min_images} held-out "
            "images; raise data.holdout, add images, or name a data.test"
        )
    logits, labels = unseen_logits(job, rows), data.labels[rows]
    predicted, before = logits.argmax(dim=1), data.reviewed.labels_before[rows]
    if not len(if_enough(job, (before != labels).nonzero())):  # The difference would show them.
        before = labels
    counts, by_cell = class_counts(job, predicted, rows), {}
    if job.options(HoldoutOptions).by_cell:
        kept = in_large_cell(labels, max(FEWEST_IN_CELL, least_reported(job)))
        cells = class_counts(job, predicted[kept], rows[kept], balanced=True)
        by_cell = {"cell_agreement": cells.counts, "cell_squares": np.asarray(cells.squares)}
    return job.report(
        {},
        agreement=counts.counts,
        squares=np.asarray(counts.squares),
        confidences=confidence_histogram(logits, labels, least_reported(job)),
        before_reviews=[int((before >= 0).sum()), int((predicted == before).sum())],
        **by_cell,
    )


def score_spot_check(job: Job) -> Report:
    """Report the spot check's answers that the model gets right, and that the labels get wrong."""
    answers, before = job.data.labels, job.data.reviewed.labels_before
    rows = job.data.spot_check_rows()
    enough = job.minimum_met.spot_check if job.minimum_met else (False, False)
    rows, labelled = (
        each if in_all else if_enough(job, each)
        for each, in_all in zip((rows, rows[before[rows] >= 0]), enough, strict=True)
    )
    right = int((unseen_logits(job, rows).argmax(dim=1) == answers[rows]).sum())
    wrong = int((before[labelled] != answers[labelled]).sum())
    groups = len(job.data.probe_labels.groups.unique())
    return job.report(
        {}, model=stratum(right, len(rows), groups), labels=stratum(wrong, len(labelled), groups)
    )


def score_training_sample(job: Job) -> Report:
    """Report how the shared model agrees with the labels of a sample of its training images."""
    options, labelled = job.options(AgreementOptions), job.data.labelled
    order = torch.randperm(labelled, generator=job.generator("sample"))  # The same in each phase.
    rows = _of_large_classes(job, order[: math.ceil(options.share * labelled)].sort().values)
    logits = _logits(job, rows, job.folder.estimate() if options.out_of_fold else None)
    return job.report({}, agreement=class_counts(job, logits.argmax(dim=1), rows).counts)


def train_alone(job: Job) -> Report:
    """Fit the probe on this site's images alone, and score it as the shared model is scored.

    Its predictions stay here, for the site's report. So does the layer, except in a simulation,
    where the server may score it on the test set.
    """
    send_layer = job.options(AloneOptions).send_layer
    if send_layer and job.node:
        raise PermissionError("a deployed site does not send the probe that it fitted alone")
    layer, predicted = keep_fit_alone(job)
    rows = reported_rows(job)
    counts = class_counts(job, predicted[rows], rows)
    sent = {name: values.numpy() for name, values in layer.items() if send_layer}
    correct = counts.counts[2].sum()
    return job.report({}, scored=len(rows), correct=correct, groups=counts.groups, **sent)


def keep_fit_alone(job: Job) -> tuple[dict[str, Tensor], Tensor]:
    """Return the site's own layer and each image's predicted class, and keep the scored ones."""
    layer, logits = _fit_alone(job)
    predicted = logits.argmax(dim=1)
    if len(rows := scored_rows(job)):
        kept = {"predicted": predicted[rows], "logits": logits[rows], **layer}
        write_tensors(job.folder.alone, kept, {"encoder": job.frozen.digests["encoder"]})
    return layer, predicted


def own_fit(job: Job) -> dict[str, Tensor]:
    """Return the site's own layer on the order's encoder, and its `logits` for the scored rows."""
    rows = scored_rows(job)
    with suppress(DataError):
        kept, said = read_tensors(job.folder.alone)
        if said.get("encoder") == job.frozen.digests["encoder"] and len(kept["logits"]) == len(
            rows
        ):
            return kept
    layer, logits = _fit_alone(job)  # Fine-tuning has changed the features.
    return {"logits": logits[rows], **layer}


def _fit_alone(job: Job) -> tuple[dict[str, Tensor], Tensor]:
    probes = job.order.settings.phases_of(RidgeSettings).values()
    balance: bool | Literal["auto"] = next((probe.balance for probe in probes), "auto")
    layer, estimate = fit_alone(job.probe_site(job.frozen.features()), balance=balance)
    return layer, estimate.logits + estimate.log_prior


def is_unseen(job: Job) -> Tensor:
    """Mark the images that `unseen_logits` judges without having learnt from their groups."""
    return torch.arange(len(job.data)) >= (0 if _fold_estimate(job) else job.data.trainable)


def scored_rows(job: Job) -> Tensor:
    """Return the unseen rows with a label. A class that lies in one fold is not scored."""
    labels, estimate = job.data.labels, _fold_estimate(job)
    is_scored = is_unseen(job) & (labels >= 0)
    return (is_scored & estimate.scored[labels] if estimate else is_scored).nonzero()[:, 0]


def unseen_logits(job: Job, rows: Tensor) -> Tensor:
    """Return the logits that the run's score rests on, shape (rows, classes), on the CPU."""
    return _logits(job, rows, _fold_estimate(job))


def class_counts(
    job: Job, predicted: Tensor, rows: Tensor, *, balanced: bool = False
) -> ClassCounts:
    """Count the predictions for those rows. With `balanced`, each class has a weight of 1."""
    labels, groups = job.data.labels[rows], job.data.probe_labels.groups[rows]
    weights = 1 / labels.bincount()[labels].double() if balanced else None
    classes = len(job.order.model.classes)
    return ClassCounts.from_predictions(predicted, labels, classes, groups, weights)


def least_reported(job: Job) -> int:
    """Return the fewest images that a count may rest on. Only a deployed site has a minimum."""
    return job.min_images if job.node else 1


def if_enough(job: Job, rows: Tensor) -> Tensor:
    """Return the rows, or none of them if a deployed site may not report on so few."""
    return rows[:0] if job.node and len(rows) < job.min_images else rows


def _fold_estimate(job: Job) -> Estimate | None:
    return job.folder.estimate() if job.order.settings.scored_by_folds else None


@torch.no_grad()
def _logits(job: Job, rows: Tensor, estimate: Estimate | None) -> Tensor:
    """Take the estimate's logits, without the site's mix, or else run the order's model."""
    if estimate:
        return estimate.logits[rows] + estimate.log_prior
    if not len(rows):
        return torch.zeros(0, len(job.order.model.classes))
    features = job.frozen.features(rows)
    logits: Tensor = job.models.head(features.shape[1])(features)
    return logits.cpu()


def reported_rows(job: Job) -> Tensor:
    """Return the scored rows of the classes that have enough, here or in a secure total."""
    rows = scored_rows(job)
    if not (job.node and job.minimum_met):
        return _of_large_classes(job, rows)
    if _fold_estimate(job):  # A class is scored only if it fills two folds.
        return rows
    return rows[torch.tensor(job.minimum_met.held_out)[job.data.labels[rows]]]


def _of_large_classes(job: Job, rows: Tensor) -> Tensor:
    """Keep a deployed site's minimum. A simulation's sites would often have nothing to score."""
    return rows[in_large_cell(job.data.labels[rows], job.min_images)] if job.node else rows
