"""Find a site's images: its share of a data set that all can read, or its own folder."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from client_app.site.node import Node, min_images
from fedltf_core.data.checks import too_many_unreadable
from fedltf_core.data.dataset import Dataset, Remarks, Split, texts
from fedltf_core.data.public.catalogue import PUBLIC_DATA
from fedltf_core.data.public.locate import is_in_folder
from fedltf_core.data.reviewed import ReviewedImages
from fedltf_core.data.shares import Share, split_among_sites
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.assemble import read_user_data
from fedltf_core.data.user_data.labels import LabelRules
from fedltf_core.data.user_data.preprocessing import median_white_level
from fedltf_core.data.user_data.survey import Survey, survey_data
from fedltf_core.errors import DataError
from fedltf_core.names import format_names, merge_class_names, misspelt_class
from fedltf_core.settings.groups import DataSettings
from fedltf_core.settings.privacy import Unit
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.reviews import Review, match_reviews, read_reviews
from fedltf_core.wire.protocol import DataSurvey, Order


class OwnImages(NamedTuple):
    """What a site's operator is told of its data. `units` counts the labelled groups or images."""

    images: int
    labels: dict[str, int]
    units: int
    unit: Unit
    findings: bool


def survey_of(node: Node, run: Settings | None = None) -> DataSurvey:
    """Give the server what settles the classes and preprocessing, or without a `run`, all."""
    survey = _survey(node, run)
    _require_usable(Remarks(survey.tried, tuple(survey.problems)), len(survey.train))
    counts = survey.spellings(survey.train)
    least = min_images(run, node) if run else 1
    labels = {name: count if count >= least else 0 for name, count in counts.items()}
    if run and run.privacy.secure_aggregation:
        if run.data.classes:
            _require_named_classes(counts, node.data_settings(run.data))
        # A class that only one site names is that site's own part of every total.
        labels = dict.fromkeys(run.data.classes or labels, 0)
    return DataSurvey(
        images=len(survey.train),
        labels=labels,
        findings=survey.findings,
        traits=survey.stats(),
        usual_white=median_white_level(
            [survey.inspected[entry.file].stats for entry in survey.train]
        ),
    )


def own_images(node: Node, run: Settings) -> OwnImages:
    """Count the site's images as its reviews leave them."""
    survey = _survey(node, run)
    entries = dict(enumerate(survey.train))
    if node.reviews and node.reviews.is_file():
        paths = [entry.path for entry in survey.train]
        digests = [survey.inspected[entry.file].digest for entry in survey.train]
        for row, review in match_reviews(read_reviews(node.reviews), paths, digests).by_row.items():
            if review.excluded or not survey.findings:  # It may be about one finding alone.
                entries[row] = replace(entries[row], label=review.label)
    labelled = [entry for entry in entries.values() if entry.label]
    counts = survey.spellings(labelled)
    labels = merge_class_names(counts).counts(counts)
    units = len({entry.group or entry.file for entry in labelled})
    has_groups = any(entry.group for entry in survey.train)
    return OwnImages(
        len(entries), labels, units, "group" if has_groups else "image", survey.findings
    )


def _survey(node: Node, run: Settings | None) -> Survey:
    return survey_data(node.data_settings(run.data if run else None), node.cache, site=node.name)


def _require_named_classes(labels: Collection[str], settings: DataSettings) -> None:
    """The site's own names stay here, so it says only which of the run's classes may be meant."""
    rules, classes = LabelRules(settings), settings.classes or ()
    if odd := sorted(name for name in labels if not rules.is_named_class(name)):
        lacking = [name for name in classes if rules.key(name) not in map(rules.key, labels)]
        likely = sorted({x for name in odd if (x := misspelt_class(name, classes))}) or lacking
        meant = f", perhaps meant for {format_names(likely)}" * bool(likely)
        error = DataError(f"data.classes lacks this site's {format_names(odd)}{meant}. Rename it.")
        error.without_names = f"it has a class that data.classes lacks{meant}"
        raise error


def share_of(
    order: Order, node: Node | None, site_reviews: Sequence[Review] = ()
) -> tuple[Split, Share, Remarks]:
    """Return a split, the site's part of it, and what only the site knows to be wrong there.

    `site_reviews` are those of a deployed site's own images. A simulation's are in its settings.
    """
    settings, remarks, reviews = order.settings, Remarks(), None
    if node and settings.sites_bring_data:
        dataset = read_user_data(node.data_settings(settings.data), node.cache, site=node.name)
        remarks = _usable(dataset)
        train = replace(dataset.train, sites=texts([node.name] * len(dataset.train)))
        dataset = replace(dataset, train=train)
        reviews = ReviewedImages.of(dataset, site_reviews)
        remarks = replace(
            remarks,
            problems=(*remarks.problems, *reviews.problems()),
            notes=(*remarks.notes, *reviews.notes()),
            warnings=(*remarks.warnings, *reviews.warnings()),
        )
    elif node:
        dataset = _public_data(settings.data, node)
    else:
        dataset = load_dataset(settings.data)
    return (
        dataset.train,
        split_among_sites(dataset, settings, only=order.site, reviews=reviews)[order.site],
        remarks,
    )


def _public_data(data: DataSettings, node: Node) -> Dataset:
    """The node's paths usually name its own images, so they count only if they hold this data."""
    public, path, labels = PUBLIC_DATA.get(data.images_of), node.data_path, node.labels
    paths = {
        "path": path if public and path and is_in_folder(public, path) else None,
        "labels": labels if labels and labels.suffix == ".pt" else None,
    }
    return load_dataset(data.model_copy(update=paths))


def _usable(dataset: Dataset) -> Remarks:
    """Refuse unusable data. A private run only warns at the site, since a refusal would tell."""
    remarks = dataset.remarks
    try:
        _require_usable(remarks, len(dataset.train))
    except DataError as error:
        if not dataset.file_by_file:
            raise
        return replace(remarks, warnings=(*remarks.warnings, f"{error} The run goes on."))
    return remarks


def _require_usable(remarks: Remarks, images: int) -> None:
    if refusal := too_many_unreadable(remarks):
        error = DataError(refusal)
        error.without_names = "over 5% of its images are missing or unreadable"
        raise error
    if not images:
        raise DataError("The site has no training image. Check its data-path, or its table.")
