"""Measure the true accuracy, from a person's answers for unseen images drawn at random."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedltf.review.order import without_copies
from fedltf.review.results import find_results
from fedltf_core.metrics import stratum
from fedltf_core.names import ClassKeys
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
    """Count the reviews, by row, that answer a finished check of images unseen by this run."""
    key = ClassKeys(images.classes)
    numbers = {key(name): number for number, name in enumerate(images.classes)}
    answered = (row for row, r in reviews.items() if r.kind == "spot_check" and not r.excluded)
    rows = np.array(without_copies(images, (r for r in sorted(answered) if images.unseen[r])), int)
    # A class that the model lacks gets a number that nothing has.
    answers = np.array([numbers.get(key(reviews[row].label), len(numbers)) for row in rows])
    groups = Counter(site for site, _ in set(zip(images.sites, images.groups, strict=True)))
    sites, (model, labels) = np.array(images.sites, object)[rows], np.zeros((2, 4))
    for site in (checked := sorted(set(sites))):
        right = (images.predicted[rows] == answers)[sites == site]
        wrong = (images.given[rows] != answers)[(sites == site) & (images.given[rows] >= 0)]
        model += stratum(right.sum(), len(right), groups[site])
        labels += stratum(wrong.sum(), len(wrong), groups[site])
    return SpotCheckSummary.of(checked, model, labels)


def spot_check_of(run: RunFolder) -> SpotCheckSummary | None:
    """Score a run by the finished checks in its own reviews.csv."""
    reviews = read_reviews(file) if (file := run.path / REVIEWS_FILE).is_file() else []
    is_here = run.summary().status == "completed" and (run.path / "sites").is_dir()
    if not (is_here and any(review.kind == "spot_check" for review in reviews)):
        return None
    images = find_results(run.path).predictions
    return score_spot_check(images, match_reviews(reviews, images.paths, images.digests).by_row)
