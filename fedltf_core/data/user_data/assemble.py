"""Decode a survey's images, and make a data set of them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedltf_core.arrays import Pixels
from fedltf_core.data.dataset import (
    NO_LABEL,
    Dataset,
    Labels,
    Problem,
    Remarks,
    Selection,
    Split,
    Texts,
    texts,
)
from fedltf_core.data.look_alikes import mark_look_alikes
from fedltf_core.data.user_data.cache import CachedImage, ImageCache
from fedltf_core.data.user_data.findings import numbered_findings, refuse_too_many
from fedltf_core.data.user_data.labels import class_list, mark_warnings, order_notes
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.data.user_data.listing import Entry
from fedltf_core.data.user_data.preprocessing import (
    choose_preprocessing,
    depth_warnings,
    unnamed_depth_warnings,
)
from fedltf_core.data.user_data.survey import survey_data
from fedltf_core.images.near_duplicates import cluster_near_duplicates
from fedltf_core.names import ClassList, format_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.targets import Predicts, target_of


def read_user_data(settings: DataSettings, cache: ImageCache, site: str = "") -> Dataset:
    """Decode a source into the cache. Files that cannot be read become problems, not errors."""
    survey = survey_data(settings, cache, site)
    preprocessing = choose_preprocessing(settings, survey.stats())

    def classes_of(train: Sequence[Entry], test: Sequence[Entry]) -> ClassList:
        fixed = LAYOUTS[settings.type].fixed_classes(settings)
        classes = class_list(survey.spellings(train), survey.spellings(test), settings, fixed=fixed)
        if survey.findings:
            refuse_too_many(classes.names)
        return classes

    classes_of(survey.train, survey.test)  # Refuses wrong classes before the slow part.

    digest_of = {file: info.digest for file, info in survey.inspected.items()}
    results = cache.store({digest: file for file, digest in digest_of.items()}, preprocessing)
    cached = {
        f: s for f, digest in digest_of.items() if isinstance(s := results[digest], CachedImage)
    }
    unreadable = [
        Problem(entry.path, f"unreadable: {results[digest_of[entry.file]]}", unreadable=True)
        for entry in (*survey.train, *survey.test)
        if entry.file not in cached
    ]
    train, test = ([e for e in part if e.file in cached] for part in (survey.train, survey.test))
    classes = classes_of(train, test)
    predicts: Predicts = "findings" if survey.findings else "grade" if settings.ordered else "class"
    if survey.findings:
        train, test = ([replace(e, true_label="") for e in part] for part in (train, test))
        labels, notes = numbered_findings([*train, *test], target_of(predicts, classes.names))
    else:
        numbers, notes = classes.numbers(), order_notes(classes.names, settings)
        truths = (e.true_label if classes.key(e.true_label) in numbers else e.label for e in test)
        labels = _numbered([*(entry.label for entry in train), *truths], classes)

    def pixels(entries: Sequence[Entry]) -> Pixels:
        return cache.pixels([(digest_of[e.file], e.file) for e in entries], preprocessing)

    def split(entries: Sequence[Entry], labels: Labels) -> Split:
        def column(name: str) -> list[str]:
            return [getattr(entry, name) for entry in entries]

        known = any(column("true_label"))
        return Split(
            images=pixels(entries),
            labels=labels,
            true_labels=_numbered(column("true_label"), classes) if known else None,
            paths=texts(column("path")),
            files=texts(column("file")),
            digests=texts([digest_of[entry.file] for entry in entries]),
            sites=texts(column("site")) if any(column("site")) else None,
            groups=texts(column("group")) if any(column("group")) else None,
            votes=texts(column("votes")) if any(column("votes")) else None,
            ballots=_ballots(entries, classes) if any(column("ballots")) else None,
        )

    remarks = Remarks(
        files=survey.tried,
        problems=(*survey.problems, *unreadable, *_duplicates(train, test, cached, classes.key)),
        notes=(*classes.merges, *survey.notes, *notes),
        warnings=(
            *survey.warnings,
            *mark_warnings(classes.names, settings),
            *depth_warnings(survey.white_levels_by_site(), preprocessing),
            *unnamed_depth_warnings(settings, survey.stats()),
        ),
    )
    parts = split(train, labels[: len(train)]), split(test, labels[len(train) :])
    dataset = Dataset(
        classes.names, *parts, preprocessing, remarks, settings.file_by_file, predicts
    )
    if settings.near_duplicates:
        hashes = texts([cached[entry.file].pixel_hash for entry in (*train, *test)])
        dataset = mark_near_duplicates(dataset, pixels([*train, *test]), hashes)
    return mark_look_alikes(dataset, cache.root) if settings.look_alikes and train else dataset


def _numbered(labels: Sequence[str], classes: ClassList) -> Labels:
    """A true label that is no class of the run gets a number that no given label has."""
    numbers = classes.numbers()
    return np.array(
        [numbers.get(classes.key(label), len(numbers)) if label else NO_LABEL for label in labels],
        np.int64,
    )


def _ballots(entries: Sequence[Entry], classes: ClassList) -> Labels:
    """Number each image's votes. One for a label that is no class of the run is dropped."""
    numbers = classes.numbers()
    ballots = np.full((len(entries), max(len(entry.ballots) for entry in entries)), NO_LABEL)
    for row, entry in enumerate(entries):
        cast = [numbers[key] for key in map(classes.key, entry.ballots) if key in numbers]
        ballots[row, : len(cast)] = cast
    return ballots


def _duplicates(
    train: Sequence[Entry],
    test: Sequence[Entry],
    cached: Mapping[str, CachedImage],
    key: Callable[[str], str],
) -> list[Problem]:
    """Report training images that recur in the test set, or under another label."""
    tested = {cached[entry.file].pixel_hash: entry for entry in test}
    by_pixels = defaultdict(list)
    for entry in train:
        by_pixels[cached[entry.file].pixel_hash].append(entry)
    problems = []
    for pixel_hash, entries in by_pixels.items():
        by_label = {key(entry.label): entry for entry in entries if entry.label}
        for entry in entries:
            if pixel_hash in tested:
                problems.append(
                    Problem(entry.path, f"duplicate of the test image {tested[pixel_hash].path}")
                )
            if entry.label and len(by_label) > 1:
                others = [e.path for each, e in by_label.items() if each != key(entry.label)]
                problems.append(
                    Problem(
                        entry.path, f"duplicate of {format_names(others, 3)}, under another label"
                    )
                )
    return problems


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
