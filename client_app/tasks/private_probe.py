"""The exact sums of the private probe. Only the gate calls these, and it adds the noise.

An order gives a centre or a last layer, and no weights: every group counts once.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from client_app.job import Job
from fedltf_core.privacy import bounded_sums
from fedltf_core.privacy.bounded_sums import Sums
from fedltf_core.privacy.releases import CENTRE, SUMS, VOTES
from fedltf_core.wire.options import ProbeOptions


def centre_sums(job: Job) -> Sums:
    features, _, groups = _labelled(job)
    return bounded_sums.centre_sums(features, groups)


def ridge_sums(job: Job) -> Sums:
    centre = torch.tensor(job.options(ProbeOptions).centre, dtype=torch.float64)
    return bounded_sums.ridge_sums(*_labelled(job), centre, len(job.order.model.classes))


@torch.no_grad()
def vote_sums(job: Job) -> Sums:
    features, labels, groups = _labelled(job)
    head = job.models.head(features.shape[1]).cpu()
    return bounded_sums.vote_sums(features, labels, groups, head.weight, head.bias)


def _labelled(job: Job) -> tuple[Tensor, Tensor, Tensor]:
    """Return the training set's features, shape (images, features), its labels and its groups.

    Only named groups count. Whether two images look alike can depend on the other files.
    """
    data = job.data
    if len(data):
        features = job.frozen.features().cpu()
    else:  # A blank image gives the width, so that a site without images answers as any other.
        blank = np.zeros((1, *job.order.model.preprocessing.shape), np.uint8)
        features = job.hardware.outputs(job.frozen.encoder(), blank)
    rows = slice(data.labelled)
    return features[rows], data.labels[rows], data.probe_labels.named_groups[rows]


EXACT_SUMS: dict[str, Callable[[Job], Sums]] = {
    CENTRE: centre_sums,
    SUMS: ridge_sums,
    VOTES: vote_sums,
}
