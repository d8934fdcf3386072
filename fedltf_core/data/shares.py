"""What each simulated site holds. Server and sites each work it out from the settings."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedltf_core.arrays import Pixels
from fedltf_core.data import noise
from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Rows, Selection, Split, Texts
from fedltf_core.data.holdout import held_out, held_out_one_by_one, units_of, with_their_units
from fedltf_core.data.noise import LabelSpace, read_class_map
from fedltf_core.data.partition import partition, partition_groups
from fedltf_core.data.public.catalogue import ASYMMETRIC_MAPS, CIFAR100_BLOCK_MAP
from fedltf_core.data.reviewed import ReviewedImages, reviews_for
from fedltf_core.errors import DataError, SettingsError
from fedltf_core.probe.labels import Reviewed, SiteLabels
from fedltf_core.seeds import numpy_generator
from fedltf_core.settings.relevance import ANDC_NEEDS_A_POOL
from fedltf_core.settings.schema import Settings
from fedltf_core.targets import Target

_FEW_OVERWRITTEN = 0.1  # Of a site's corrections.


@dataclass(frozen=True)
class Share:
    """One site's part of the training split. Every array has shape (the site's images,).

    Attributes:
        rows: Its images' rows in the split.
        given_labels: What it trains on, after any synthetic noise and any review.
        true_labels: For scoring only; NO_LABEL where they are unknown.
        held_out: The images that it scores instead of training on.
        labels_before: The labels before any review.
        answers: What a person has confirmed or corrected of each label; NO_LABEL for nothing.
        spot_checked: Those of them that were drawn at random. They are held out.
        one_sided: Those of them that cannot show how often the site's labels err.
        units: Names what each image must stay with: its group, its copies and its look-alikes.
        spans_sites: The images whose unit another site holds too.
    """

    rows: Rows
    given_labels: Labels
    true_labels: Labels
    held_out: NDArray[np.bool_]
    labels_before: Labels
    answers: Labels
    spot_checked: NDArray[np.bool_]
    one_sided: NDArray[np.bool_]
    units: Texts
    spans_sites: NDArray[np.bool_]

    @property
    def reviewed(self) -> NDArray[np.bool_]:
        return np.asarray(self.answers != NO_LABEL)

    def order(self) -> Rows:
        """Return the site's order: labelled images, unlabelled ones, and those held out."""
        return np.argsort(np.where(self.held_out, 2, self.given_labels == NO_LABEL), kind="stable")

    @property
    def noise_rate(self) -> float | None:
        """The fraction of wrong labels, among those whose truth is known."""
        known = (self.given_labels != NO_LABEL) & (self.true_labels != NO_LABEL)
        return float((self.given_labels != self.true_labels)[known].mean()) if known.any() else None


@dataclass(frozen=True)
class _Labelled:
    """The labelled images of one site, with all that a noise model may look at."""

    labels: Labels
    images: Pixels
    position: int
    sites: int
    space: LabelSpace
    generator: np.random.Generator


def split_among_sites(
    dataset: Dataset,
    settings: Settings,
    only: str | None = None,
    reviews: ReviewedImages | None = None,
) -> dict[str, Share]:
    """Partition, choose the holdout, add label noise, and apply the reviews.

    The reviews come last, so that they move no image to another site or out of the holdout. They
    are the run's own unless others are given.

    Returns shares by site name: all of them, or that of the site `only`.
    """
    reviews = reviews or ReviewedImages.of(dataset, reviews_for(settings))
    train, space = dataset.train, label_space(dataset.classes, settings)
    truth = train.true_labels
    if truth is None:  # Noise that we add is measured against the labels as they were.
        truth = np.full(len(train), NO_LABEL) if settings.noise.type == "none" else train.labels
    if settings.noise.type == "andc":
        train = _corrupt_pooled(train, settings, space)
    parts = _rows_by_site(train, settings)
    if only and dataset.file_by_file:  # To refuse a site without images would give that away.
        parts.setdefault(only, np.arange(0))
    held = _held_out(dataset, parts, settings, reviews.spot_checked)
    positions = {name: n for n, name in enumerate(settings.partition.names or parts)}
    units, shares = units_of(train), {}
    holders = Counter(unit for rows in parts.values() for unit in set(units[rows]))
    for name, rows in parts.items():
        if only not in (None, name):
            continue
        given = train.labels[rows]
        known = given != NO_LABEL
        images = Selection(train.images, rows[known])
        generator = numpy_generator(settings.seed, "noise", name)
        site = _Labelled(given[known], images, positions[name], len(positions), space, generator)
        given[known] = NOISE_MODELS[settings.noise.type](site, settings)
        if len(rows) and reviews.excluded[rows].all() and not dataset.file_by_file:
            error = DataError(f"The reviews exclude every image of {name}. Remove the site.")
            error.without_names = "its reviews exclude all its images"
            raise error
        kept = ~reviews.excluded[rows]
        shares[name] = _reviewed_share(
            rows[kept], given[kept], truth, held, reviews, units, holders, dataset.target
        )
    return shares


def _held_out(
    dataset: Dataset, parts: Mapping[str, Rows], settings: Settings, spot_checked: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    train, fraction = dataset.train, settings.data.holdout
    if len(dataset.test) and not settings.holds_out_beside_a_test_set:
        held = np.zeros(len(train), bool)
    elif dataset.file_by_file:
        held = held_out_one_by_one(train, fraction, settings.seed)
    else:
        held = held_out(train, parts, fraction, settings.seed)
    return held | (spot_checked if dataset.file_by_file else with_their_units(train, spot_checked))


def _reviewed_share(
    rows: Rows,
    given: Labels,
    truth: Labels,
    held: NDArray[np.bool_],
    reviews: ReviewedImages,
    units: Texts,
    holders: Counter[str],
    target: Target,
) -> Share:
    """`given` has shape (the site's images,), and the other arrays cover the whole split."""
    answers = reviews.labels[rows]
    reviewed, typed = answers != NO_LABEL, reviews.typed[rows] & ~reviews.spot_checked[rows]
    earlier, overwritten = reviews.moved_from[rows], reviews.overwritten[rows]
    given = np.where(earlier != NO_LABEL, earlier, given)
    corrected = (labels := target.merged(answers, given)) != given
    # A typed list of corrections lacks the right labels, and corrected data lacks the wrong ones.
    one_sided = overwritten | (typed & corrected[typed & ~overwritten].all())
    if overwritten.sum() > _FEW_OVERWRITTEN * corrected.sum():
        one_sided = reviewed
    return Share(
        rows,
        labels,
        truth[rows],
        held[rows],
        labels_before=given,
        answers=answers,
        spot_checked=reviews.spot_checked[rows],
        one_sided=one_sided,
        units=units[rows],
        spans_sites=np.array([holders[unit] > 1 for unit in units[rows]], bool),
    )


def look_alike_rows(train: Split, rows: Rows) -> Rows:
    """Return the places among `rows` of the images that looks alone joined to others of them."""
    if train.look_alikes is None:
        return rows[:0]

    def sizes(units: Texts) -> Rows:
        _, numbers, counts = np.unique(units[rows], return_inverse=True, return_counts=True)
        return np.asarray(counts[numbers])

    before = units_of(replace(train, look_alikes=None))
    return np.flatnonzero(sizes(units_of(train)) > sizes(before))


def labels_of(train: Split, share: Share, order: Rows) -> SiteLabels:
    """Return what the probe knows of the share's images in that order."""
    rows, before = share.rows[order], share.labels_before[order]
    votes = before[:, None]
    if train.ballots is not None:
        votes = np.pad(votes, [(0, 0), (0, train.ballots.shape[1] - 1)], constant_values=NO_LABEL)
        # Added noise, or a file that has been moved, leaves the raters' votes behind.
        rated = (train.ballots[rows, 0] != NO_LABEL) & (before == train.labels[rows])
        votes[rated] = train.ballots[rows[rated]]
    named = np.arange(len(rows)) if train.groups is None else group_numbers(train)[rows]
    groups = np.unique(share.units[order], return_inverse=True)[1]
    reviewed = share.reviewed[order], before, share.one_sided[order]
    given, votes_, groups_, named_ = map(
        torch.tensor, (share.given_labels[order], votes, groups, named)
    )
    return SiteLabels(given, votes_, Reviewed(*map(torch.tensor, reviewed)), groups_, named_)


def label_space(classes: Sequence[str], settings: Settings) -> LabelSpace:
    """Take asymmetric noise's class map from `noise.map`, or else the data set's usual one."""
    if settings.noise.map:
        return LabelSpace(len(classes), read_class_map(settings.noise.map, classes))
    published = ASYMMETRIC_MAPS.get(settings.data.images_of, {})
    return LabelSpace(len(classes), CIFAR100_BLOCK_MAP if settings.noise.blocks else published)


def _corrupt_pooled(train: Split, settings: Settings, space: LabelSpace) -> Split:
    if train.sites is not None:
        raise SettingsError(ANDC_NEEDS_A_POOL)
    labels, known = train.labels.copy(), train.labels != NO_LABEL
    generator, noise_settings = numpy_generator(settings.seed, "pooled noise"), settings.noise
    labels[known] = noise.corrupt(
        labels[known], noise_settings.kind, noise_settings.rate, space, generator
    )
    return replace(train, labels=labels)


def _by_rule(site: _Labelled, settings: Settings) -> Labels:
    noise_settings = settings.noise
    return noise.corrupt(
        site.labels, noise_settings.type, noise_settings.rate, site.space, site.generator
    )


def _by_site(site: _Labelled, settings: Settings) -> Labels:
    draws = numpy_generator(settings.seed, "noisy sites")
    rate = noise.site_noise_rates(site.sites, settings.noise, draws)[site.position]
    return noise.redraw_labels(site.labels, rate, site.space.classes, site.generator)


def _by_instance(site: _Labelled, settings: Settings) -> Labels:
    rate, classes = settings.noise.rate, site.space.classes
    return noise.corrupt_by_instance(
        site.labels, site.images, rate, classes, site.generator, seed=settings.seed
    )


NOISE_MODELS: dict[str, Callable[[_Labelled, Settings], Labels]] = {
    **dict.fromkeys(noise.NOISE_RULES, _by_rule),
    "per_site": _by_site,
    "instance": _by_instance,
    "andc": lambda site, _: site.labels,  # They were corrupted before the partition.
    "dcan": lambda site, settings: noise.corrupt_within(
        site.labels, settings.noise, site.generator
    ),
}


def _rows_by_site(train: Split, settings: Settings) -> dict[str, Rows]:
    """Take the sites that the source names, or partition by the labels that it gives."""
    if train.sites is not None:
        return {name: np.flatnonzero(train.sites == name) for name in sorted(set(train.sites))}
    generator = numpy_generator(settings.seed, "partition")
    if settings.partition.sites == 1 and train.files is not None:
        parts = [np.arange(len(train))]
    elif train.groups is None:
        parts = partition(train.labels, settings.partition, generator)
    else:
        parts = partition_groups(train.labels, group_numbers(train), settings.partition, generator)
    if settings.partition.names:
        return dict(zip(settings.partition.names, parts, strict=True))
    digits = max(2, len(str(len(parts) - 1)))
    return {f"site-{index:0{digits}}": rows for index, rows in enumerate(parts)}


def group_numbers(train: Split) -> Rows:
    """Number the groups from 0. An image without one is a group of its own."""
    assert train.groups is not None
    numbers: dict[str | int, int] = {}
    return np.array(
        [numbers.setdefault(group or row, len(numbers)) for row, group in enumerate(train.groups)],
        np.int64,
    )
