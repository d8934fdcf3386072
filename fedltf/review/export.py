"""`fedltf review --export`: the data's label table, with the reviews applied."""

import os
import shlex
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from fedltf.review.results import Results
from fedltf.saved_model.output import refuse_image_or_model, write_out
from fedltf_core.data.dataset import NO_LABEL
from fedltf_core.data.user_data.cache import FileInfo
from fedltf_core.data.user_data.findings import numbered_findings, refuse_too_many, spellings_of
from fedltf_core.data.user_data.layouts import LAYOUTS
from fedltf_core.data.user_data.listing import Entry
from fedltf_core.errors import DataError, FedLTFError, readable_paths
from fedltf_core.events import Event, emit
from fedltf_core.names import ClassKeys, format_names, merge_class_names
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import REVIEWS_FILE, match_reviews, read_reviews
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text
from fedltf_core.storage.suspects import SUSPECTS_FILE
from fedltf_core.targets import Findings, Target

_OPTIONAL_COLUMNS = {"site": "", "split": "train", "group": "", "true_label": ""}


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


def export_labels(results: Results, out: Path, *, overwrite: bool = False) -> list[str]:
    """Write the table, and return the lines that say what it holds."""
    _refuse_target(results, out)
    entries, digests = listed_images(results)
    trained = [row for row, entry in enumerate(entries) if entry.split == "train"]
    matches = match_reviews(
        read_reviews(results.reviews_file) if results.reviews_file.exists() else [],
        [entries[row].path for row in trained],
        [digests[row] for row in trained],
    )
    if lost := [review.path for review in matches.unmatched]:
        emit(Event("warning", f"These reviews name no training image: {format_names(lost, 5)}."))
    reviews = {trained[position]: review for position, review in matches.by_row.items()}
    target = results.predictions.target
    if new := {
        r.label for r in reviews.values() if not r.excluded and target.number(r.label) is None
    }:
        emit(
            Event("warning", f"These labels are no class of the run: {format_names(sorted(new))}.")
        )
    answers = {row: review.label for row, review in reviews.items() if not review.excluded}
    labels, changed = (_classes if target.exclusive else _findings)(entries, answers, target)
    kept = [
        replace(entry, label=label)
        for row, (entry, label) in enumerate(zip(entries, labels, strict=True))
        if row in answers or row not in reviews
    ]
    table = _csv(kept).encode(errors="backslashreplace")
    with readable_paths():
        would_lose = out.is_file() and out.read_bytes() not in (b"", table)
    if would_lose and not overwrite:
        raise DataError(f"--export {out} exists. Name a new file, or add --overwrite.")
    write_out(out, table, "--export")
    lines = [
        f"{out} lists {len(kept):,} images. Relabelled: {changed:,}. "
        f"Left out: {len(entries) - len(kept):,}."
    ]
    # Images that lie inside a table have no file for a path to name.
    if (root := results.data.path) and all(e.file == os.path.join(root, e.path) for e in kept):
        command = shlex.join(["fedltf", "train", str(out), f"data.path={root}"])
        lines.append(f"Its paths start from {root}, as in: {command}")
    return lines


def _classes(
    entries: list[Entry], answers: dict[int, str], target: Target
) -> tuple[list[str], int]:
    """Return each image's label, and how many the reviews have changed."""
    key, labels = ClassKeys(target.classes), [entry.label for entry in entries]
    spelt = {key(name): name for name in target.classes}
    changed = sum(key(label) != key(labels[row]) for row, label in answers.items())
    for row, label in answers.items():
        labels[row] = spelt.get(key(label), label)
    return labels, changed


def _findings(
    entries: list[Entry], answers: dict[int, str], target: Target
) -> tuple[list[str], int]:
    """Spell out what was not assessed, or one review would make it absent all over its site."""
    named = spellings_of([*(entry.label for entry in entries), *answers.values()], findings=True)
    refuse_too_many(classes := merge_class_names(named, target.classes).names)
    given, _ = numbered_findings(entries, target := Findings(classes))
    labels = target.merged(
        [target.number(answers[row]) or 0 if row in answers else -1 for row in range(len(entries))],
        given,
    )
    marks, sites = target.by_question(labels), np.array([entry.site for entry in entries])
    # A finding that is absent all over a site has to be named there, to count as assessed.
    in_full = {site: bool((marks[sites == site].amax(dim=0) == 0).any()) for site in set(sites)}
    text = cache(target.text)
    texts = [text(x, in_full=in_full[site]) for x, site in zip(labels.tolist(), sites, strict=True)]
    return texts, int((labels != given).sum())


def _refuse_target(results: Results, out: Path) -> None:
    refuse_image_or_model(out, ".csv", "--export")
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".tsv", ".gz"):
        raise DataError(f"--export writes CSV, and {out} names another format. Name a .csv file.")
    table, root, real = results.data.labels, results.data.path, Path(os.path.realpath(out))
    if root and not table and real.is_relative_to(root):
        raise DataError(
            f"--export {out} lies among your images, where `fedltf train` would take it for their "
            f"labels. Name a file outside {root}."
        )
    given = (table, results.data.test, results.data.reviews)
    is_table = os.path.exists(out) and any(f and f.is_file() and out.samefile(f) for f in given)
    if is_table or real.name.lower() in (REVIEWS_FILE, SUSPECTS_FILE):
        raise DataError(
            f"--export {out} would take the place of your labels, the reviews or the suspects. "
            "Name a new .csv file."
        )


def _csv(entries: list[Entry]) -> str:
    columns = ["label"] + [
        name
        for name, usual in _OPTIONAL_COLUMNS.items()
        if any(getattr(entry, name) != usual for entry in entries)
    ]
    rows = (
        [as_path(entry.path), *(as_text(getattr(entry, name)) for name in columns)]
        for entry in sorted(entries, key=lambda entry: entry.path)
    )
    return csv_text(["path", *columns], rows)
