"""Decode a survey's images, and make a data set of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fedltf_core.data.dataset import NO_LABEL, Dataset, Findings, Labels, Problem, Split, texts
from fedltf_core.data.user_data.cache import ImageCache, Stored
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.data.user_data.listing import Entry
from fedltf_core.data.user_data.preprocessing import choose_preprocessing, depth_warnings
from fedltf_core.data.user_data.survey import survey_data
from fedltf_core.names import ClassList, agree_on_classes, format_names, name_key
from fedltf_core.settings.schema import DataSettings


def read_user_data(settings: DataSettings, cache: ImageCache, site: str = "") -> Dataset:
    """Decode a source into the cache. Files that cannot be read become problems, not errors."""
    survey = survey_data(settings, cache, site)
    preprocessing = choose_preprocessing(settings, survey.traits())
    fixed = LAYOUTS[settings.type].fixed_classes(settings)
    _class_list(survey.train, survey.test, fixed)  # Refuses unknown classes before the slow part.

    digest_of = {file: seen.digest for file, seen in survey.inspected.items()}
    results = cache.store({digest: file for file, digest in digest_of.items()}, preprocessing)
    stored = {f: s for f, digest in digest_of.items() if isinstance(s := results[digest], Stored)}
    unreadable = [
        Problem(entry.path, f"unreadable: {results[digest_of[entry.file]]}", unreadable=True)
        for entry in (*survey.train, *survey.test)
        if entry.file not in stored
    ]
    train, test = ([e for e in part if e.file in stored] for part in (survey.train, survey.test))
    classes = _class_list(train, test, fixed)
    numbers = classes.numbers()

    def split(entries: Sequence[Entry]) -> Split:
        def column(name: str) -> list[str]:
            return [getattr(entry, name) for entry in entries]

        known = any(column("true_label"))
        return Split(
            images=cache.pixels([stored[entry.file].slot for entry in entries], preprocessing),
            labels=_numbered(column("label"), numbers),
            true_labels=_numbered(column("true_label"), numbers) if known else None,
            paths=texts(column("path")),
            files=texts(column("file")),
            digests=texts([digest_of[entry.file] for entry in entries]),
            sites=texts(column("site")) if any(column("site")) else None,
            groups=texts(column("group")) if any(column("group")) else None,
        )

    findings = Findings(
        files=survey.tried,
        problems=(*survey.problems, *unreadable, *_duplicates(train, test, stored)),
        notes=(*classes.merges, *survey.notes),
        warnings=tuple(depth_warnings(survey.usual_white_by_site(), preprocessing)),
    )
    test = [
        replace(e, label=e.true_label) if name_key(e.true_label) in numbers else e for e in test
    ]
    return Dataset(classes.names, split(train), split(test), preprocessing, findings)


def _class_list(
    train: Sequence[Entry], test: Sequence[Entry], fixed: Sequence[str] | None
) -> ClassList:
    trained = Counter(entry.label for entry in train if entry.label)
    return agree_on_classes(trained, {entry.label for entry in test}, fixed)


def _numbered(labels: Sequence[str], numbers: Mapping[str, int]) -> Labels:
    """A true label that is no class of the run gets a number that no given label has."""
    return np.array(
        [numbers.get(name_key(label), len(numbers)) if label else NO_LABEL for label in labels],
        np.int64,
    )


def _duplicates(
    train: Sequence[Entry], test: Sequence[Entry], stored: Mapping[str, Stored]
) -> list[Problem]:
    """Report training images that recur in the test set, or under another label."""
    tested = {stored[entry.file].look: entry for entry in test}
    alike = defaultdict(list)
    for entry in train:
        alike[stored[entry.file].look].append(entry)
    problems = []
    for look, entries in alike.items():
        by_label = {name_key(entry.label): entry for entry in entries if entry.label}
        for entry in entries:
            if look in tested:
                problems.append(
                    Problem(entry.path, f"duplicate of the test image {tested[look].path}")
                )
            if entry.label and len(by_label) > 1:
                others = [e.path for key, e in by_label.items() if key != name_key(entry.label)]
                problems.append(
                    Problem(
                        entry.path, f"duplicate of {format_names(others, 3)}, under another label"
                    )
                )
    return problems
