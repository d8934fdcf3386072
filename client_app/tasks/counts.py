"""The counts that a run with secure sums adds up, and any other takes from `prepare`."""

import torch

from client_app.job import Job
from client_app.tasks.scoring import if_enough
from fedltf_core.wire.protocol import TaskResult


def count_labels(job: Job) -> TaskResult:
    """Count each class, the reviews and their spot checks, and the look-alikes and their groups.

    A secure total also gets the counts that show where the sites meet the minimum between them.
    """
    data, target = job.data, job.target
    alike = if_enough(job, torch.tensor(data.look_alikes, dtype=torch.long))
    look_alikes = [len(alike), len(data.probe_labels.groups[alike].unique())]
    reviewed, checked = data.reviewed.mask.nonzero()[:, 0], data.spot_check_rows()
    counts = target.per_choice(data.labels)[target.class_choices]
    if job.minimum_met:
        return job.result(
            {},
            per_class=counts,
            reviews=[len(reviewed), len(checked)],
            look_alikes=look_alikes,
            cells=job.summing_site(torch.empty(len(data), 0)).cells(),
            held_out=target.per_choice(data.labels[data.held_out_rows()]),
            checked_labels=(data.reviewed.labels_before[checked] >= 0).sum(),
        )
    reviews = [len(if_enough(job, rows)) for rows in (reviewed, checked)]
    if len(checked) > reviews[1]:
        job.notes.append(f"its spot check is left out, as it has under {job.min_images} images")
    if job.node and ((counts > 0) & (counts < job.min_images)).any():
        counts *= counts >= job.min_images
        job.notes.append(f"its counts leave out the classes with under {job.min_images} images")
    return job.result({}, per_class=counts, reviews=reviews, look_alikes=look_alikes)
