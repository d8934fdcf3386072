"""Measure what the final model needs for its release: its curves, and what is familiar to it."""

import torch

from client_app.job import Job
from client_app.tasks.scoring import least_reported, reported, unseen_logits
from fedltf_core.chunks import FEW_CLASSES
from fedltf_core.probe.site import Sums
from fedltf_core.probe.suspects import label_errors, score_questions
from fedltf_core.unfamiliar import distance_counts, spread_sums
from fedltf_core.wire.protocol import TaskResult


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
