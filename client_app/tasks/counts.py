"""The counts that a run with secure sums adds up, and any other takes from `prepare`."""

import torch

from client_app.job import Job
from client_app.tasks.scoring import if_enough
from fedltf_core.wire.protocol import Report


def count_labels(job: Job) -> Report:
    """Count each class, the reviews and their spot checks, and the look-alikes and their groups."""
    data, classes = job.data, len(job.order.model.classes)
    reviewed = data.reviewed.mask.nonzero()[:, 0], data.spot_check_rows()
    reviews = [len(if_enough(job, rows)) for rows in reviewed]
    if len(reviewed[1]) > reviews[1]:
        job.notes.append(f"its spot check is left out, as it has under {job.min_images} images")
    counts = data.labels[data.labels >= 0].bincount(minlength=classes).tolist()
    if job.node and any(0 < count < job.min_images for count in counts):
        counts = [count if count >= job.min_images else 0 for count in counts]
        job.notes.append(f"its counts leave out the classes with under {job.min_images} images")
    alike = if_enough(job, torch.tensor(data.look_alikes, dtype=torch.long))
    look_alikes = [len(alike), len(data.probe_labels.groups[alike].unique())]
    return job.report({}, per_class=counts, reviews=reviews, look_alikes=look_alikes)
