"""The figures that every contender is judged by. All shares are percentages."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from benchmarks.user_data.image_sets import ImageSet

Figures = dict[str, Any]


def accuracy_figures(recall: dict[str, float], images: ImageSet) -> Figures:
    """Return the mean of the classes' recalls, and that of the rarest class if there is one."""
    classes, counts = np.unique(images.true_labels, return_counts=True)
    figures = {"balanced accuracy": float(np.mean([recall[name] for name in classes]))}
    if counts.min() < counts.max():
        figures["rare recall"] = recall[classes[counts.argmin()]]
    return figures


def flag_figures(flagged: NDArray[np.bool_], images: ImageSet) -> Figures:
    """Judge the flags on the training images. Without any flag, none counts as right."""
    figures = {"flagged": 100 * float(flagged.mean())}
    if images.is_wrong.any():
        found = int((flagged & images.is_wrong).sum())
        figures["flags right"] = 100 * found / max(1, int(flagged.sum()))
        figures["wrong labels flagged"] = 100 * found / int(images.is_wrong.sum())
    return figures


def wrong_among_top_k(worst_first: ArrayLike, images: ImageSet) -> float:
    """Return the share of wrong labels in a ranking's first k rows, where k labels are wrong."""
    return 100 * float(images.is_wrong[np.asarray(worst_first)[: images.is_wrong.sum()]].mean())
