"""Mark the near-duplicates in a user's data, which would otherwise flatter its scores."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fedltf_core.data.dataset import Dataset, Problem, Selection, Texts
from fedltf_core.images.near_duplicates import cluster_near_duplicates
from fedltf_core.pixels import Pixels


def mark_near_duplicates(dataset: Dataset, images: Pixels, pixel_hashes: Texts) -> Dataset:
    """Fill in `train.clusters` and `test.leaked`, and add what was found to the findings.

    Args:
        dataset: User data.
        images: Its training images, and then its test images.
        pixel_hashes: One for each of those, equal for equal pixels.
    """
    train, test, findings = dataset.train, dataset.test, dataset.findings
    if not len(train):
        return dataset
    assert train.paths is not None
    assert test.paths is not None
    # In the order of the hashes, so that the names of files and folders play no part.
    _, firsts, distinct = np.unique(pixel_hashes, return_index=True, return_inverse=True)
    clusters, look_alikes = cluster_near_duplicates(Selection(images, firsts))
    train_clusters, test_clusters = np.split(clusters[distinct], [len(train)])
    members = defaultdict(list)
    for cluster, path in zip(train_clusters.tolist(), train.paths, strict=True):
        members[cluster].append(path)

    leaks = [
        Problem(path, f"leaked: near-duplicate of the training image {members[cluster][0]}")
        for cluster, path in zip(test_clusters.tolist(), test.paths, strict=True)
        if cluster in members
    ]
    copies = [
        Problem(path, f"near-duplicate of {first}")
        for first, *others in members.values()
        for path in others
    ]
    warning = _warning(len(leaks), len(test), len(copies), look_alikes)
    return replace(
        dataset,
        train=replace(train, clusters=train_clusters if copies else None),
        test=replace(test, leaked=np.isin(test_clusters, train_clusters) if leaks else None),
        findings=replace(
            findings,
            problems=(*findings.problems, *leaks, *copies),
            warnings=(*findings.warnings, warning) if warning else findings.warnings,
        ),
    )


def _warning(leaks: int, tested: int, copies: int, look_alikes: int) -> str:
    sentences = []
    if leaks:
        sentences.append(
            f"Near-duplicates of training images make up {leaks:,} of the {tested:,} test images, "
            "which flatters the test accuracy. Take them out of the test set."
        )
    if copies:
        holdout = "" if tested else " Each is scored together with its original."
        sentences.append(f"Near-duplicates among the training images: {copies:,}.{holdout}")
    if look_alikes:
        sentences.append(
            f"{look_alikes:,} images are so alike that only exact copies were found among them. "
            "If they show the same objects, give each object a group in a table."
        )
    return " ".join(sentences)
