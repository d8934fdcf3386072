"""Measure the true accuracy, from a person's answers for unseen images drawn at random."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from fedltf.review.results import find_results, without_copies
from fedltf_core.metrics import stratum
from fedltf_core.seeds import derive_seed
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import REVIEWS_FILE, Review, match_reviews, read_reviews
from server_app.records.run_folder import RunFolder
from server_app.records.summary import SpotCheckSummary


def draw_spot_check(predictions: Predictions, count: int, seed: int = 0) -> list[int]:
    """Return the rows of up to `count` unseen images, each from another group.

    The draw depends on the images' content alone. So it is the same after a restart, a larger one
    begins with the smaller, and neither scores nor earlier reviews can bias it.
    """

    def name(row: int) -> str:
        return predictions.digests[row] or predictions.paths[row]

    # One image stands for its group, so that a large group is no likelier to be drawn.
    first: dict[int, int] = {}
    for row in sorted(np.flatnonzero(predictions.unseen).tolist(), key=name):
        first.setdefault(int(predictions.groups[row]), row)
    rows = sorted(first.values(), key=lambda row: derive_seed(seed, "spot check", name(row)))
    return without_copies(predictions, rows)[:count]


def score_spot_check(images: Predictions, reviews: Mapping[int, Review]) -> SpotCheckSummary | None:
    """Count the reviews, by row, that answer a finished check of images unseen by this run.

    An unfinished check gives no figure, since the images that were put off may be the hard ones.
    """
    target, groups = (
        images.target,
        Counter(x for x, _ in set(zip(images.sites, images.groups, strict=True))),
    )
    answered = (row for row, r in reviews.items() if r.kind == "spot_check" and not r.excluded)
    by_site = defaultdict(list)
    for row in without_copies(images, (row for row in sorted(answered) if images.unseen[row])):
        # A class that the model lacks agrees with nothing.
        label = target.number(reviews[row].label)
        answer = (
            np.full(target.questions, len(target.choices))
            if label is None
            else target.chosen([label])[0].numpy()
        )
        by_site[images.sites[row]].append(
            [_agreement(each[row], answer) for each in (images.predicted, images.given)]
        )
    model, labels = np.zeros((2, 4))
    for site, pairs in by_site.items():
        right, wrong = (
            [x for x, _ in pairs if x is not None],
            [1 - x for _, x in pairs if x is not None],
        )
        model += stratum(sum(right), len(right), groups[site])
        labels += stratum(sum(wrong), len(wrong), groups[site])
    return SpotCheckSummary.of(sorted(by_site), model, labels)


def _agreement(choices: NDArray[np.int64], answer: NDArray[np.int64]) -> float | None:
    both = (choices >= 0) & (answer >= 0)
    return float((choices == answer)[both].mean()) if both.any() else None


def spot_check_of(run: RunFolder) -> SpotCheckSummary | None:
    """Score a run by the finished checks in its own reviews.csv."""
    reviews = read_reviews(file) if (file := run.path / REVIEWS_FILE).is_file() else []
    is_checked = any(review.kind == "spot_check" for review in reviews)
    if not (is_checked and run.summary().status == "completed" and (run.path / "sites").is_dir()):
        return None
    images = find_results(run.path).predictions
    return score_spot_check(images, match_reviews(reviews, images.paths, images.digests).by_row)
