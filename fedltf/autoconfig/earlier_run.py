"""The overrides of `fedltf run` that repeat an earlier run on the data as it is now."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedltf.autoconfig.overrides import data_overrides, output_dir_override, surveyed
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.reviewed import APPLIED_REVIEWS, read_named_reviews
from fedltf_core.data.user_data.preprocessing import choose_preprocessing
from fedltf_core.data.user_data.survey import Survey
from fedltf_core.errors import DataError, IdleOverrideError, SettingsError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.names import format_names
from fedltf_core.settings.choices import Given, names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.resolve import split_overrides
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import private_folder, write_text
from fedltf_core.storage.model_file import MODEL_FILE, read_spec
from fedltf_core.storage.reviews import REVIEWS_FILE, Review, read_reviews, write_reviews
from fedltf_core.storage.spreadsheet import as_path
from server_app.planning.backbone import BACKBONES, size_overrides
from server_app.records.run_folder import RunFolder

_SOURCE_KEYS = ("data", "data.path", "data.labels")
# A stage 1 fits only the very images that it saw, and a review may exclude some.
_NEVER_TAKEN = (*_SOURCE_KEYS, "output_dir", "data.reviews", "pretrain.from")
_MODEL_KEYS = ("model", "model.name", "model.from")
_SIZE_KEYS = ("data.image_size", "model.input_size")
# Beside a merged file in the cache: the files that it was made of.
_SOURCES_SUFFIX = ".sources.json"


def repeat_overrides(path: Path, run: Path, overrides: Sequence[str]) -> list[str]:
    """Return the earlier run's overrides and its reviews, and then the user's, which win."""
    given, earlier = split_overrides(overrides), _read_earlier(run)
    taken = split_overrides(earlier.overrides or ())
    taken = {key: text for key, text in taken.items() if key not in _NEVER_TAKEN}
    if any(given.get(key, taken.get(key)) != taken.get(key) for key in _MODEL_KEYS):
        taken = _for_another_model(taken, given, earlier)
    taken |= _source(path, earlier.data, taken, given)
    taken |= output_dir_override(path, given, given.get("method", earlier.method))
    taken = _without_idle(taken, given)
    settings = Given(given, Path.cwd()).resolved(taken)
    survey = surveyed(settings)

    if len(settings.classifier_phases) > 1 >= len(earlier.classifier_phases):
        taken.setdefault("keep_better_phase", "true")
    if not (names(given, *_SIZE_KEYS) or settings.model.source):
        taken |= _size(run, earlier, settings, survey)
    taken = _without_unused_by(survey, taken, Given(given, Path.cwd()).resolved(taken))
    if given.get("data.reviews") != "null" and (
        reviews := reviews_file(run, earlier.data.reviews, settings.data.reviews)
    ):
        given["data.reviews"] = str(reviews)
    return Given(given, Path.cwd()).joined(taken)


@readable_paths()
def _read_earlier(run: Path) -> Settings:
    if not RunFolder(run).holds_a_run:
        raise DataError(
            f"--from {run} is not a run. Name the folder that `fedltf train` wrote, the one with "
            "config.yaml."
        )
    earlier = RunFolder(run).read_settings()
    if earlier.runtime == "deploy":
        raise SettingsError(
            f"--from {run} is a deployed run, whose images and reviews stay at the sites. Repeat "
            "its `fedltf deploy run`: each site applies its own reviews."
        )
    if not earlier.data.is_user_data or earlier.overrides is None:
        cause = f"trained on data={earlier.data.type}"
        if earlier.data.is_user_data:
            cause = "does not record its command"
        raise SettingsError(
            f"--from {run} cannot be used: that run {cause}. Repeat its `fedltf run`, with "
            f"data.reviews={run / REVIEWS_FILE} if you have reviewed it."
        )
    return earlier


def _for_another_model(
    taken: Mapping[str, str], given: Mapping[str, str], earlier: Settings
) -> dict[str, str]:
    """Drop what described the earlier backbone, and the size that `train` gave it."""
    dropped = {"model.name", "model.from", "model.interpolation", "model.input_size"}
    if given.get("model.from", "null") != "null":  # It brings its own network and pixels.
        dropped |= {"model", "data.image_size", "data.channels"}
    usual = {each.name: str(each.size) for each in BACKBONES}.get(earlier.model.name or "")
    if taken.get("data.image_size") == usual:
        dropped.add("data.image_size")
    kept = {key: text for key, text in taken.items() if key not in dropped}
    return kept | ({"model": "pretrained"} if "model.name" in given else {})


def _source(
    path: Path, earlier: DataSettings, taken: Mapping[str, str], given: Mapping[str, str]
) -> dict[str, str]:
    """Read the same files as before in the same way. Sites may have taken the classes' place."""
    same = path in (earlier.path, earlier.labels) and path.exists() and "data" not in given
    if same and earlier.labels and earlier.labels.exists():
        return {"data": "table", "data.labels": str(earlier.labels), "data.path": str(earlier.path)}
    if same and earlier.type not in ("folder", "table"):
        return {"data": earlier.type, "data.path": str(path)}
    found = data_overrides(path, {**taken, **given})
    if same and earlier.type == "folder" and found["data"] == "table":
        return {"data": "folder", "data.path": str(path)}
    if earlier.labels and earlier.path and not earlier.labels.is_relative_to(earlier.path):
        found.setdefault("data.path", str(earlier.path))  # Another table of the same images.
    return found


def _without_idle(taken: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Drop the earlier overrides that the user's, or another layout, leave no use for."""
    kept = dict(taken)
    while True:
        try:
            Given(given, Path.cwd()).resolved(kept)
        except IdleOverrideError as error:
            if error.key in given or error.key not in kept:
                raise
            del kept[error.key]
        else:
            return kept


def _without_unused_by(
    survey: Survey, taken: Mapping[str, str], settings: Settings
) -> dict[str, str]:
    """Drop the earlier overrides that new sites or a new test set leave no use for."""
    unused = []
    if any(entry.site for entry in survey.train):
        unused.append("partition")
    if not survey.test:
        unused.append("data.test_images")
    return {key: text for key, text in taken.items() if not names([key], *unused)}


def _size(run: Path, earlier: Settings, settings: Settings, survey: Survey) -> dict[str, str]:
    """Keep a size that followed from the images, though new images would give another."""
    if (settings.model.type, settings.model.name) != (earlier.model.type, earlier.model.name):
        return size_overrides(settings.model.name or "", settings, survey.stats().longer_side)
    if not (run / MODEL_FILE).is_file():
        return {}
    spec = read_spec(run)
    if choose_preprocessing(settings.data, survey.stats()).image_size == spec.image_size:
        return {}
    size = {"data.image_size": str(spec.image_size)}
    return size | ({"model.input_size": str(spec.pretrained.input_size)} if spec.pretrained else {})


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
