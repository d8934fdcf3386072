"""The reviews that a run hands on to the next."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.reviewed import APPLIED_REVIEWS, read_named_reviews
from fedltf_core.errors import readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from fedltf_core.storage.files import private_folder, write_text
from fedltf_core.storage.reviews import REVIEWS_FILE, Review, read_reviews, write_reviews
from fedltf_core.storage.spreadsheet import as_path

# Beside a merged file in the cache: the files that it was made of.
_SOURCES_SUFFIX = ".sources.json"


def reviews_file(run: Path, begun_with: Path | None, added: Path | None) -> Path | None:
    """Name one file with the reviews that the run applied, those made since, and those `added`."""
    own = run / REVIEWS_FILE
    applied, made = (
        read_reviews(file) if file.is_file() else [] for file in (run / APPLIED_REVIEWS, own)
    )
    # A run's own file begins as a copy of those that it applied, unless somebody replaced it.
    paths = {review.path for review in made}
    if missing := [review for review in applied if review.path not in paths]:
        lacking = format_names(sorted({review.path for review in missing}), 5)
        text = f"{own} lacks reviews that its run applied, and they still apply: {lacking}."
        emit(Event("note", f"{text} To take one back, give its path a row with no label."))
    late = list(_late_reviews(begun_with, applied, but=(own, added)))
    if not (missing or made or late):
        if not added:
            emit(Event("note", f"{run} has no reviews. `fedltf review` makes them."))
        return added
    if not (missing or late) and added in (None, own):
        return own
    # The late ones beat what the run began with, and yield to the run's own review.
    copied = next(_positions_beyond(applied, made), len(made))
    merged = [*missing, *made[:copied], *late, *made[copied:]]
    if added in (None, own):
        return _in_the_cache(merged, [own])
    return _in_the_cache([*merged, *read_named_reviews(added)], [own, added])


@readable_paths()
def _sources(file: Path) -> list[Path]:
    """Return the files that a merged one was made of, or else the file itself."""
    record = file.with_suffix(_SOURCES_SUFFIX)
    return list(map(Path, json.loads(record.read_bytes()))) if record.is_file() else [file]


def _late_reviews(
    begun_with: Path | None, applied: Sequence[Review], but: Sequence[Path | None]
) -> Iterator[Review]:
    """Yield the rows that reached a run's reviews too late for it, as from a page left open."""
    for file in _sources(begun_with) if begun_with else []:
        reviews = read_reviews(file) if file not in but and file.is_file() else []
        if late := [reviews[position] for position in _positions_beyond(applied, reviews)]:
            text = f"Rows that {file} has gained since that run began count too: {len(late):,}."
            emit(Event("note", text))
            yield from late


def _positions_beyond(known: Sequence[Review], reviews: Sequence[Review]) -> Iterator[int]:
    """Yield where a row is new. They are counted, since an undo repeats an earlier row."""

    def as_written(review: Review) -> Review:
        return replace(review, path=as_path(review.path))

    left = Counter(map(as_written, known))
    for position, review in enumerate(map(as_written, reviews)):
        left[review] -= 1
        if left[review] < 0:
            yield position


@readable_paths()
def _in_the_cache(reviews: Sequence[Review], sources: Sequence[Path]) -> Path:
    """The earlier run's folder is left as it is, and the new run keeps a copy of its own."""
    folder = cache_folder() / "reviews"
    private_folder(folder)
    record = json.dumps([str(source) for source in sources])
    file = folder / f"{hashlib.sha256(ascii([record, reviews]).encode()).hexdigest()[:24]}.csv"
    write_text(file.with_suffix(_SOURCES_SUFFIX), record)
    write_reviews(file, reviews)
    return file
