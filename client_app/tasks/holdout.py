"""Score the global model on the images that the site held out."""

import torch

from client_app.job import Job
from client_app.site.policy import in_large_class
from fedltf_core.metrics import ClassCounts
from fedltf_core.wire.protocol import Report


@torch.no_grad()
def score_holdout(job: Job) -> Report:
    """Report the class counts of agreement with the held-out labels, shape (3, classes)."""
    data, classes = job.data, len(job.order.model.classes)
    rows = torch.arange(data.trainable, len(data))
    rows = rows[data.labels[rows] >= 0]
    if job.node:  # A simulation's sites are often too small to leave anything to score.
        reportable = in_large_class(data.labels[rows], job.min_images)
        if not reportable.all():
            job.notes.append(
                f"its held-out score leaves out the classes with under {job.min_images} held-out "
                "images; raise data.holdout, or name a data.test"
            )
        rows = rows[reportable]
    if not len(rows):
        return job.report({}, agreement=torch.zeros(3, classes))
    features = job.frozen.features(rows)
    predicted = job.models.head(features.shape[1])(features).argmax(dim=1).cpu()
    return job.report(
        {}, agreement=ClassCounts.from_predictions(predicted, data.labels[rows], classes).counts
    )
