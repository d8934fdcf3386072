"""List a run's data as it is now, which also has the images that the run left out."""

from dataclasses import replace

import numpy as np

from fedltf.review.results import Results
from fedltf_core.data.dataset import NO_LABEL
from fedltf_core.data.user_data.cache import FileInfo
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.data.user_data.listing import Entry
from fedltf_core.errors import FedLTFError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import match_reviews, read_reviews


@readable_paths()
def listed_images(results: Results) -> tuple[list[Entry], list[str]]:
    """Return the data's images and their digests. A user's are listed as they are now."""
    data, images = results.data, results.predictions
    if not data.is_user_data:
        entries = [
            Entry(path, "", images.classes[label], site=site)
            for path, label, site in zip(images.paths, images.given, images.sites, strict=True)
        ]
        return entries, images.digests
    entries = LAYOUTS[data.type].list_images(data, results.cache.root).entries
    if data.group_pattern == "auto":  # Its column of patients would be lost.
        entries = [replace(entry, group=entry.group or entry.likely_group) for entry in entries]
    found = results.cache.inspect([entry.file for entry in entries])
    infos = (found[entry.file] for entry in entries)
    return entries, [info.digest if isinstance(info, FileInfo) else "" for info in infos]


def with_excluded(results: Results) -> Results:
    """Add the images that earlier reviews kept out of this run, so they can be brought back."""
    images, file = results.predictions, results.reviews_file
    reviews = read_reviews(file) if file.exists() else []
    unmatched = match_reviews(reviews, images.paths, images.digests).unmatched
    if not (excluded := [review for review in unmatched if review.excluded]):
        return results
    if results.data.is_user_data:
        try:
            entries, digests = listed_images(results)
        except FedLTFError as error:
            emit(Event("warning", f"The images that were excluded earlier are not shown. {error}"))
            return results
        found = match_reviews(excluded, [entry.path for entry in entries], digests).by_row
        sites = {"", *images.sites} if len(results.all_sites) > 1 else {e.site for e in entries}
        added = [(entries[row], digests[row]) for row in found if entries[row].site in sites]
    else:
        added = [(Entry(review.path, "", ""), "") for review in excluded]
    target, count = images.target, len(added)
    labels = [target.number(entry.label) for entry, _ in added]
    given = target.chosen([NO_LABEL if x is None else x for x in labels]).squeeze(1).numpy()
    unknown, zeros = np.full_like(given, NO_LABEL), np.zeros_like(given, np.float32)
    left_out = replace(
        images,
        sites=[entry.site for entry, _ in added],
        paths=[entry.path for entry, _ in added],
        files=[entry.file for entry, _ in added],
        digests=[digest for _, digest in added],
        given=given,
        suggested=unknown,
        predicted=unknown,
        runner_up=unknown,
        scores=zeros,
        gaps=zeros,
        held_out=np.zeros(count, bool),
        unseen=np.zeros(count, bool),
        groups=np.arange(count),
    )
    votes = [*results.votes, *[""] * count]
    return replace(results, predictions=Predictions.join([images, left_out]), votes=votes)
