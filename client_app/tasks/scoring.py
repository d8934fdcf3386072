"""Score models against the site's given labels. None of these tasks changes the shared model."""

import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from client_app.job import Job
from fedltf_core.arrays import FEW_CLASSES
from fedltf_core.errors import DataError
from fedltf_core.metrics import ClassCounts, stratum
from fedltf_core.probe.alone import fit_alone
from fedltf_core.probe.site import FEWEST_IN_CELL, Estimate, Sums
from fedltf_core.probe.suspects import label_errors, score_questions
from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.unfamiliar import distance_counts, spread_sums
from fedltf_core.wire.protocol import AgreementOptions, AloneOptions, HoldoutOptions, TaskResult


class Scored(NamedTuple):
    """Some of a site's rows, and as much of their labels as counts."""

    rows: Tensor
    labels: Tensor

    @classmethod
    def of(cls, labels: Tensor) -> "Scored":
        return cls(rows := (labels >= 0).nonzero()[:, 0], labels[rows])


def score_holdout(job: Job) -> TaskResult:
    """Report how the shared model agrees with labels that it has not seen.

    That is by class and by confidence, and in all for the labels as they were before any review.
    """
    (rows, labels), data, target = reported(job), job.data, job.target
    if not torch.equal(labels, scored(job).labels):
        job.notes.append(
            f"its held-out score leaves out the classes with under {job.min_images} held-out "
            "images; raise data.holdout, add images, or name a data.test"
        )
    logits, before = unseen_logits(job, rows), data.reviewed.labels_before[rows]
    changed = (before != data.labels[rows]).nonzero()
    if not (told := len(if_enough(job, changed))):
        before = labels  # The difference would show those few.
    predicted = target.decide(logits)
    counts, more = class_counts(job, predicted, rows, labels), dict[str, Any]()
    before_reviews = target.counts(predicted, target.only(before, target.chosen(labels) >= 0))
    if job.options(HoldoutOptions).by_cell:
        kept = _in_large_classes(job, labels, max(FEWEST_IN_CELL, least_reported(job)))
        cells = class_counts(job, predicted, rows, kept, balanced=True)
        more = {"cell_agreement": cells.counts, "cell_squares": cells.squares}
    return job.result(
        {},
        agreement=counts.counts,
        squares=np.asarray(counts.squares),
        confidences=target.confidences(logits, labels, least_reported(job)),
        before_withheld=len(changed) > told,
        before_reviews=before_reviews.counts.sum(axis=1)[::2],
        **more | ({} if counts.errors is None else {"errors": counts.errors}),
    )


def score_spot_check(job: Job) -> TaskResult:
    """Report the spot check's answers that the model gets right, and that the labels get wrong."""
    answers, before = job.data.labels, job.data.reviewed.labels_before
    rows = job.data.spot_check_rows()
    enough = job.minimum_met.spot_check if job.minimum_met else (False, False)
    rows, labelled = (
        each if in_all else if_enough(job, each)
        for each, in_all in zip((rows, rows[before[rows] >= 0]), enough, strict=True)
    )
    target = job.target
    right = float(target.agreement(target.decide(unseen_logits(job, rows)), answers[rows]).sum())
    wrong = float((1 - target.agreement(before[labelled], answers[labelled])).sum())
    groups = len(job.data.probe_labels.groups.unique())
    return job.result(
        {}, model=stratum(right, len(rows), groups), labels=stratum(wrong, len(labelled), groups)
    )


def score_training_sample(job: Job) -> TaskResult:
    """Report how the shared model agrees with the labels of a sample of its training images."""
    options, labelled = job.options(AgreementOptions), job.data.labelled
    order = torch.randperm(labelled, generator=job.generator("sample"))  # The same in each phase.
    rows = order[: math.ceil(options.share * labelled)].sort().values
    rows = rows[_in_large_classes(job, job.data.labels[rows], least_reported(job)) >= 0]
    logits = _logits(job, rows, job.folder.estimate() if options.out_of_fold else None)
    counts = class_counts(job, job.target.decide(logits), rows, job.data.labels[rows])
    return job.result({}, agreement=counts.counts)


def train_alone(job: Job) -> TaskResult:
    """Fit the probe on this site's images alone, and score it as the shared model is scored.

    Its predictions stay here, for the site's report. So does the layer, except in a simulation,
    where the server may score it on the test set.
    """
    send_layer = job.options(AloneOptions).send_layer
    if send_layer and job.node:
        raise PermissionError("a deployed site does not send the probe that it fitted alone")
    layer, predicted = keep_fit_alone(job)
    rows, labels = reported(job)
    counts = class_counts(job, predicted[rows], rows, labels)
    sent = {name: values.numpy() for name, values in layer.items() if send_layer}
    correct = counts.counts[2].sum()
    return job.result({}, scored=len(rows), correct=correct, groups=counts.groups, **sent)


def keep_fit_alone(job: Job) -> tuple[dict[str, Tensor], Tensor]:
    """Return the site's own layer and each image's predicted class, and keep the scored ones."""
    layer, logits = _fit_alone(job)
    predicted = logits.argmax(dim=1)
    if len(rows := scored(job).rows):
        kept = {"predicted": predicted[rows], "logits": logits[rows], **layer}
        write_tensors(job.folder.alone, kept, {"encoder": job.frozen.digests["encoder"]})
    return layer, predicted


def own_fit(job: Job) -> dict[str, Tensor]:
    """Return the site's own layer on the order's encoder, and its `logits` for the scored rows."""
    rows = scored(job).rows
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
    site, ordered = job.probe_site(job.frozen.features()), job.target.predicts == "grade"
    layer, estimate = fit_alone(site, balance=balance, ordered=ordered)
    return layer, estimate.logits + estimate.log_prior


def is_unseen(job: Job) -> Tensor:
    """Mark the images that `unseen_logits` judges without having learnt from their groups."""
    return torch.arange(len(job.data)) >= (0 if _fold_estimate(job) else job.data.trainable)


def scored(job: Job) -> Scored:
    """Return the unseen rows with a label. A class that lies in one fold is not scored."""
    return Scored.of(_scored_labels(job))


def reported(job: Job) -> Scored:
    """Return those of the classes that have enough, here or in a secure total."""
    labels, target = _scored_labels(job), job.target
    if not (job.node and job.minimum_met):
        return Scored.of(_in_large_classes(job, labels, least_reported(job)))
    if _fold_estimate(job):  # A class is scored only if it fills two folds.
        return Scored.of(labels)
    has_enough = torch.tensor(job.minimum_met.held_out)
    return Scored.of(target.only(labels, has_enough[target.chosen(labels)]))


def fold_logits(job: Job, estimate: Estimate) -> Tensor:
    """Return the logits from out of fold, without the site's mix."""
    return job.target.joined([each.logits + each.log_prior for each in estimate.by_question()])


def unseen_logits(job: Job, rows: Tensor) -> Tensor:
    """Return the logits that the run's score rests on, shape (rows, classes), on the CPU."""
    return _logits(job, rows, _fold_estimate(job))


def class_counts(
    job: Job, predicted: Tensor, rows: Tensor, labels: Tensor, *, balanced: bool = False
) -> ClassCounts:
    return job.target.counts(
        predicted, labels, job.data.probe_labels.groups[rows], balanced=balanced
    )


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
        return fold_logits(job, estimate)[rows]
    if not len(rows):
        return torch.zeros(0, len(job.order.model.classes))
    features = job.frozen.features(rows)
    logits: Tensor = job.models.head(features.shape[1])(features)
    return logits.cpu()


def _scored_labels(job: Job) -> Tensor:
    labels, estimate = job.data.labels, _fold_estimate(job)
    kept = is_unseen(job)[:, None]
    if estimate:
        kept = kept & estimate.scored.flatten()[job.target.chosen(labels)]
    return job.target.only(labels, kept)


def _in_large_classes(job: Job, labels: Tensor, least: int) -> Tensor:
    is_large = job.target.per_choice(labels) >= least
    return job.target.only(labels, is_large[job.target.chosen(labels)])


def count_scores(job: Job) -> TaskResult:
    """Report each class's curve and, for few classes, the images by label and by prediction.

    For findings, `label_errors` takes the place of the latter.
    """
    (rows, labels), target = reported(job), job.target
    logits, estimate, posterior = unseen_logits(job, rows), job.folder.estimate(), None
    if estimate:
        scores = score_questions(estimate, job.data.labels_by_question(target))
        posterior = target.posterior_of([each.posterior[rows] for each in scores])
    tables = {"curves": target.curves(logits, labels, posterior, least_reported(job)).counts}
    classes, answers = len(target.classes), target.by_question(labels)
    if not target.exclusive:
        errors = torch.zeros(classes, 5)
        for number, part in enumerate(estimate.by_question() if estimate else ()):
            errors[number] = label_errors(part, scores[number], answers[:, number])
        tables["label_errors"] = errors.numpy()
    elif classes <= FEW_CLASSES:
        cells = (labels * classes + logits.argmax(dim=1)).bincount(minlength=classes**2)
        least = 1 if job.minimum_met else least_reported(job)  # A row of the total has enough.
        tables["confusion"] = (cells * (cells >= least)).view(classes, -1).numpy()
    return job.result({}, **tables)


@torch.no_grad()
def sum_spread(job: Job) -> TaskResult:
    """Take the images that the probe took, so that the difference gives none away."""
    site = job.summing_site(job.frozen.features().cpu())
    columns = (each[site.rows] for each in (site.features, site.folds, site.labels.groups))
    features, folds, groups = columns
    return _report(job, spread_sums(features, folds, groups, job.models.tensors("axes")))


@torch.no_grad()
def count_distances(job: Job) -> TaskResult:
    site = job.summing_site(job.frozen.features().cpu())
    rows = torch.cat([site.rows, job.data.held_out_rows()])
    features, folds, labels = (x[rows] for x in (site.features, site.folds, site.labels.leading))
    counts = distance_counts(
        features,
        folds,
        job.target.kinds(labels),
        job.models.tensors("axes"),
        classes=len(job.target.classes),
        min_images=least_reported(job),
    )
    return _report(job, counts)


def _report(job: Job, sums: Sums) -> TaskResult:
    return job.result({}, **{key: values.numpy() for key, values in sums.items()})
