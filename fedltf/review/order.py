"""Which images to review first."""

from collections.abc import Container, Iterable
from typing import Literal

import numpy as np

from fedltf_core.storage.predictions import Predictions

Goal = Literal["labels", "model"]


def review_order(predictions: Predictions, goal: Goal, reviewed: Container[int] = ()) -> list[int]:
    """Return the rows that are worth a look, best first, without those already `reviewed`.

    For `labels` the likeliest errors lead, and images without a label come last. For `model` the
    smallest gaps between the top two classes lead, and held-out images, which teach it nothing,
    are left out.
    """
    if goal == "labels":
        scores, given = predictions.scores, predictions.given
        urgency = predictions.target.urgency(scores, np.abs(predictions.suggested - given))
        rows = np.lexsort((predictions.gaps, -scores, -urgency, given < 0))
    else:
        rows = np.argsort(predictions.gaps, kind="stable")
        rows = rows[~predictions.held_out[rows]]
    return without_copies(predictions, (row for row in rows.tolist() if row not in reviewed))


def without_copies(predictions: Predictions, rows: Iterable[int]) -> list[int]:
    """Keep the first of the files with one content, since a review of it covers them all."""
    first: dict[str | int, int] = {}
    for row in rows:
        first.setdefault(predictions.digests[row] or row, row)
    return list(first.values())
