"""Find what there is to review in a run's folder, or in a deployed site's."""

import shlex
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fedltf.deploy.layout import SiteFolder, latest_site_run
from fedltf.review.migration import rebuild_predictions
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.errors import DataError, readable_paths
from fedltf_core.settings.groups import DataSettings
from fedltf_core.storage.predictions import PREDICTIONS_FILE, Predictions
from fedltf_core.storage.reviews import REVIEWS_FILE
from fedltf_core.storage.suspects import SUSPECTS_FILE, read_votes
from server_app.records.run_folder import RunFolder

_SITE_FILE = "site.toml"
Goal = Literal["labels", "model"]


@dataclass(frozen=True)
class Results:
    """What a finished run left for a review.

    Attributes:
        all_sites: Those of the run, of which `predictions` may hold only one.
        votes: For each image, how its raters labelled it; "" if it has one rater.
        finished: When the run ended, in seconds since the epoch.
        next_step: A sentence on how the reviews reach a model, and `command` is what to type.
    """

    name: str
    predictions: Predictions
    all_sites: list[str]
    votes: list[str]
    reviews_file: Path
    cache: ImageCache
    finished: float
    next_step: str
    command: str = ""

    @property
    def data(self) -> DataSettings:
        return DataSettings.model_validate(self.predictions.source)


@readable_paths()
def find_results(folder: Path) -> Results:
    """Take a run, one site of it, a deployed site's folder, or one run in that site's work-dir."""
    folder = folder.expanduser().resolve()
    if RunFolder(folder).holds_a_run:
        return _of_run(
            folder, sorted(file.parent for file in folder.glob(f"sites/*/{SUSPECTS_FILE}"))
        )
    if folder.parent.name == "sites" and RunFolder(folder.parent.parent).holds_a_run:
        return _of_run(folder.parent.parent, [folder] * (folder / SUSPECTS_FILE).is_file())
    if run := latest_site_run(folder):
        return _of_site(folder, run)
    if (folder / SUSPECTS_FILE).is_file():
        for site in (each for each in folder.parents if (each / _SITE_FILE).is_file()):
            return _of_site(site, folder)
    raise DataError(
        f"{folder} is neither a run nor a deployed site. Name the folder that `fedltf train` "
        f"wrote, or the one with your site's {_SITE_FILE}."
    )


def _of_run(folder: Path, sites: list[Path]) -> Results:
    run = RunFolder(folder)
    settings, quoted = run.read_settings(), shlex.quote(str(folder))
    if settings.runtime == "deploy":
        raise DataError(
            f"{folder} is a deployed run, whose images and suspects stay at the sites. At each "
            f"site, run `fedltf review` on the folder with its {_SITE_FILE}."
        )
    if (summary := run.summary()).status != "completed":
        raise DataError(
            f"{folder} has not finished, so it has no suspects yet. Wait for it, or go on with "
            f"`fedltf resume {quoted}`."
        )
    if not sites:
        raise DataError(
            f"{folder} has no {SUSPECTS_FILE} in sites/. Copy the whole run, or train again."
        )
    if lacking := [site for site in sites if not (site / PREDICTIONS_FILE).is_file()]:
        rebuild_predictions(run, lacking)
    data, reviews = settings.data, folder / REVIEWS_FILE
    if data.type in ("folder", "sites", "table"):
        step = "To train on the reviews:"
        command = ["fedltf", "train", str(data.labels or data.path), "--from", str(folder)]
    else:
        step, command = "To train on the reviews, repeat the run with:", [f"data.reviews={reviews}"]
    cache, names = ImageCache(cache_folder()), [site.name for site in summary.sites]
    return _results(folder.name, sites, names, reviews, cache, step, shlex.join(command))


def _of_site(folder: Path, run: Path) -> Results:
    site, work = SiteFolder(folder).read(), SiteFolder(folder).work_dir
    if not (run / PREDICTIONS_FILE).is_file():
        raise DataError(
            f"{run} is from an earlier FedLTF, which kept too little for the page. Ask the "
            f"coordinator to upgrade FedLTF and train once more. Until then, type your "
            f"corrections into {folder / REVIEWS_FILE}, under the header path,label."
        )
    step = "This site applies its reviews to every later run. Ask the coordinator to train again."
    name = f"{site.site}, {run.name}"
    cache = ImageCache(work / "cache")
    return _results(name, [run], [site.site], folder / REVIEWS_FILE, cache, step)


def _results(
    name: str,
    sites: list[Path],
    names: list[str],
    reviews: Path,
    cache: ImageCache,
    step: str,
    command: str = "",
) -> Results:
    parts = [Predictions.load(site) for site in sites]
    votes = [v for s, part in zip(sites, parts, strict=True) for v in read_votes(s, part.paths)]
    finished = max((site / SUSPECTS_FILE).stat().st_mtime for site in sites)
    images = Predictions.join(parts)
    return Results(name, images, names, votes, reviews, cache, finished, step, command)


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
