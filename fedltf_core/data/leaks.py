"""Mark the near-duplicates in a user's data, which would otherwise flatter its scores."""

from dataclasses import replace

import numpy as np

from fedltf_core.data.dataset import NO_LABEL, Dataset, Problem, Selection, Texts
from fedltf_core.images.near_duplicates import cluster_near_duplicates
from fedltf_core.pixels import Pixels


def mark_near_duplicates(dataset: Dataset, images: Pixels, pixel_hashes: Texts) -> Dataset:
    """Fill in `train.clusters` and `test.leaked`, and add what was found to the remarks.

    Args:
        dataset: User data.
        images: Its training images, and then its test images.
        pixel_hashes: One for each of those, equal for equal pixels.
    """
    train, test, remarks = dataset.train, dataset.test, dataset.remarks
    if not len(train):
        return dataset
    assert train.paths is not None
    assert test.paths is not None
    # In the order of the hashes, so that the names of files and folders play no part.
    _, firsts, distinct = np.unique(pixel_hashes, return_index=True, return_inverse=True)
    found = cluster_near_duplicates(Selection(images, firsts))
    numbers, paths = found.copies[distinct], [*train.paths, *test.paths]
    labels = np.concatenate([train.labels, test.labels]).tolist()
    originals: dict[int, int] = {}
    leaks, copies, conflicts = list[Problem](), list[Problem](), 0
    for row, number in enumerate(numbers.tolist()):
        is_trained = row < len(train)
        first = originals.setdefault(number, row) if is_trained else originals.get(number, row)
        if first == row:
            continue
        text = f"near-duplicate of {'' if is_trained else 'the training image '}{paths[first]}"
        if labels[first] not in (NO_LABEL, labels[row]) and labels[row] != NO_LABEL:
            text += f", which has another label: {dataset.target.text(labels[first])}"
            conflicts += 1
        if is_trained:
            copies.append(Problem(paths[row], text))
        else:
            leaks.append(Problem(paths[row], f"leaked: {text}"))
    warning = _warning(len(leaks), len(test), len(copies), conflicts, found.crowded)
    clusters = found.clusters[distinct][: len(train)]
    leaked = np.isin(numbers[len(train) :], numbers[: len(train)])
    return replace(
        dataset,
        train=replace(train, clusters=clusters if len(set(clusters)) < len(train) else None),
        test=replace(test, leaked=leaked if leaks else None),
        remarks=replace(
            remarks,
            problems=(*remarks.problems, *leaks, *copies),
            warnings=(*remarks.warnings, warning) if warning else remarks.warnings,
        ),
    )


def _warning(leaks: int, tested: int, copies: int, conflicts: int, look_alikes: int) -> str:
    sentences = []
    if leaks:
        sentences.append(
            f"Near-duplicates of training images make up {leaks:,} of the {tested:,} test images, "
            "which flatters the test accuracy. Take them out of the test set."
        )
    if copies:
        holdout = "" if tested else " Each is scored together with its original."
        sentences.append(f"Near-duplicates among the training images: {copies:,}.{holdout}")
    if conflicts:
        sentences.append(f"Near-duplicates whose labels differ, so one is wrong: {conflicts:,}.")
    if look_alikes:
        sentences.append(
            f"{look_alikes:,} images are so alike that only exact copies were found among them. "
            "If they show the same objects, give each object a group in a table."
        )
    return " ".join(sentences)
