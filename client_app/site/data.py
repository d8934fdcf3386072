"""A site's images and given labels. True labels and the test set stop here."""

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from client_app.site.folder import SiteStore, Tensors
from client_app.site.node import Node
from client_app.site.questions import Image, require_yes_to_images
from client_app.site.sources import share_of
from fedltf_core.arrays import Pixels
from fedltf_core.data.checks import problems_csv
from fedltf_core.data.dataset import NO_LABEL, Selection, Split, Texts
from fedltf_core.data.public.locate import cache_folder
from fedltf_core.data.shares import Share, labels_of, look_alike_rows
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.errors import ChangedDataError, RefusedError
from fedltf_core.events import printable
from fedltf_core.names import changes_between
from fedltf_core.probe.labels import Reviewed, SiteLabels
from fedltf_core.storage.feature_cache import FeatureCache
from fedltf_core.storage.files import JsonFile, write_text
from fedltf_core.storage.reviews import Review, read_reviews, write_reviews
from fedltf_core.targets import Target
from fedltf_core.wire.protocol import Order


class ReviewedRow(NamedTuple):
    row: int
    label_before: int
    spot_checked: bool
    one_sided: bool


class Manifest(JsonFile):
    """What a site holds, fixed when a run starts.

    The rows are in three runs: `labelled` ones to train on, unlabelled ones up to `trainable`,
    and then those held out. A public data set has no `files` and no `digests`. The fields from
    `ballots` on are empty where they would say nothing.

    Attributes:
        ballots, named_groups: The `votes` and `named_groups` of its SiteLabels.
        answers: For findings, what each of `reviewed` has confirmed or corrected of its label.
        units, spanning: Those of its Share, the second as rows.
        look_alikes: The rows that their looks alone have joined to others.
    """

    paths: list[str]
    labels: list[int]
    labelled: int
    trainable: int
    files: list[str]
    digests: list[str]
    votes: tuple[str, ...] = ()
    reviewed: tuple[ReviewedRow, ...] = ()
    ballots: tuple[tuple[int, ...], ...] = ()
    named_groups: tuple[int, ...] = ()
    units: tuple[str, ...] = ()
    spanning: tuple[int, ...] = ()
    look_alikes: tuple[int, ...] = ()
    answers: tuple[int, ...] = ()

    def digest(self, run_id: str) -> str:
        """One hash of it all. The folder may move, and another run gets another hash."""
        fields = {"paths", "labels", "labelled", "trainable", "digests", "reviewed", "answers"}
        hashed = self.model_dump(include=fields, exclude_defaults=True)
        content = json.dumps([run_id, hashed])
        return hashlib.sha256(content.encode()).hexdigest()[:24]

    def images(self, target: Target) -> Iterator[Image]:
        reviewed, text = {each.row for each in self.reviewed}, cache(target.text)
        for row, (digest, label) in enumerate(zip(self.digests, self.labels, strict=True)):
            name, votes = text(label), self.votes[row] if self.votes else ""
            group, is_trained_on = (self.units or self.digests)[row], row < self.labelled
            yield Image(digest, group, f"{name} {row in reviewed} {votes}", is_trained_on)

    def by_path(self) -> dict[str, str]:
        """Describe each image by its label and hash, so that changes can be named."""
        digests = self.digests or [""] * len(self.paths)
        return {p: f"{y} {d}" for p, y, d in zip(self.paths, self.labels, digests, strict=True)}


@dataclass(frozen=True)
class SiteData:
    """All that a task can see: uint8 images and given labels, in the manifest's order."""

    pixels: Pixels
    labels: Tensor
    paths: list[str]
    labelled: int
    trainable: int
    files: Sequence[str] = ()
    digests: Sequence[str] = ()
    reviews: Sequence[ReviewedRow] = ()
    votes: Sequence[str] = ()
    ballots: Sequence[Sequence[int]] = ()
    named_groups: Sequence[int] = ()
    units: Sequence[str] = ()
    spanning: Sequence[int] = ()
    look_alikes: Sequence[int] = ()
    answers: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def reviewed(self) -> Reviewed:
        reviewed, rows = Reviewed.none_of(self.labels.clone()), [r.row for r in self.reviews]
        reviewed.mask[rows] = True
        reviewed.labels_before[rows] = self.labels.new_tensor(
            [r.label_before for r in self.reviews]
        )
        reviewed.one_sided[[r.row for r in self.reviews if r.one_sided]] = True
        return reviewed

    @property
    def unit_names(self) -> Sequence[str]:
        """Name what each image must stay with."""
        return self.units or self.digests or self.paths

    @cached_property
    def probe_labels(self) -> SiteLabels:
        return SiteLabels(
            self.labels,
            torch.tensor(self.ballots) if self.ballots else self.reviewed.labels_before[:, None],
            self.reviewed,
            torch.tensor(np.unique(self.unit_names, return_inverse=True)[1], dtype=torch.long),
            torch.tensor(self.named_groups) if self.named_groups else torch.arange(len(self)),
        )

    def labels_by_question(self, target: Target) -> list[SiteLabels]:
        """Split the labels into those of each finding. One that a review left open is not sure."""
        if target.exclusive:
            return [self.probe_labels]
        whole, answers = self.probe_labels, torch.full((len(self),), NO_LABEL)
        answers[[each.row for each in self.reviews]] = answers.new_tensor(self.answers)
        columns = (target.by_question(x).T for x in (self.labels, whole.votes[:, 0], answers))
        return [
            replace(
                whole,
                given=given,
                votes=before[:, None],
                reviewed=Reviewed(answer >= 0, before, whole.reviewed.one_sided),
            )
            for given, before, answer in zip(*columns, strict=True)
        ]

    def spot_check_rows(self) -> Tensor:
        """Return the reviewed rows that were drawn at random, without copies. All are held out."""
        first: dict[str | int, int] = {}
        for row in (each.row for each in self.reviews if each.spot_checked):
            first.setdefault(self.digests[row] if self.digests else row, row)
        return torch.tensor(list(first.values()), dtype=torch.long)

    def held_out_rows(self) -> Tensor:
        """Return the rows that are held out and have a label."""
        rows = torch.arange(self.trainable, len(self))
        return rows[self.labels[rows] >= 0]

    def subset(self, rows: Tensor) -> Pixels:
        """Return those rows' images without reading them yet."""
        return Selection(self.pixels, rows.numpy())

    def images(self, rows: Tensor) -> Tensor:
        """Read those rows' images: uint8, shape (rows, channels, side, side)."""
        return torch.from_numpy(self.pixels[rows.numpy()])


def write_manifest(
    order: Order, node: Node | None, folder: SiteStore, notes: list[str]
) -> Manifest:
    """Read the site's data as it is now, and refuse it if the run began with other data."""
    for reviews in _reviews_it_may_have(order, node, folder):
        train, share, remarks = share_of(order, node, reviews)
        manifest = _manifest(train, share, order.model.target)
        if order.data_digest in (None, manifest.digest(order.run_id)):
            break
    else:
        before = Manifest.read(folder.manifest)
        changes = changes_between(before.by_path(), manifest.by_path()) if before else ""
        raise ChangedDataError(f"The data has changed since the run began. {changes}")
    if node and order.settings.sites_bring_data and not order.settings.is_private:
        require_yes_to_images(manifest.images(order.model.target), order, node)
    if reviews:
        write_reviews(folder.applied_reviews, reviews)
    if remarks.problems:
        write_text(folder.root / "problems.csv", problems_csv(remarks.problems))
        notes.append(f"its problems.csv lists {len(remarks.problems)} problems with its data")
    if said := [*remarks.notes, *(f"Warning: {each}" for each in remarks.warnings)]:
        write_text(folder.root / "notes.txt", "".join(f"{line}\n" for line in said))
        print(printable("\n".join(said)), file=sys.stderr, flush=True)
    if remarks.warnings:
        notes.append(f"its notes.txt has {len(remarks.warnings)} warnings about its data")
    manifest.write(folder.manifest)
    return manifest


def _reviews_it_may_have(
    order: Order, node: Node | None, folder: SiteStore
) -> Iterator[list[Review]]:
    """Yield the reviews that a deployed site's run may have begun with, likeliest first."""
    if not (node and node.reviews and order.settings.sites_bring_data):
        yield []
        return
    if order.data_digest:
        applied = folder.applied_reviews
        yield read_reviews(applied) if applied.is_file() else []
    # For a run that has begun, in case the work folder was emptied.
    yield read_reviews(node.reviews) if node.reviews.is_file() else []


def site_data(order: Order, node: Node | None, folder: SiteStore) -> SiteData:
    """Open the images of the manifest, from the image cache or the site's own copy."""

    def public_images() -> Tensors:
        train, share, _ = share_of(order, node)
        return {"images": torch.from_numpy(train.images[share.rows])}

    manifest = Manifest.read(folder.manifest) or write_manifest(order, node, folder, [])
    if manifest.files and node and not order.settings.sites_bring_data:
        raise RefusedError("a run of that name began on this site's own images. Start a new run")
    if manifest.files:
        cache, form = node.cache if node else ImageCache(cache_folder()), order.model.preprocessing
        pixels = cache.pixels(list(zip(manifest.digests, manifest.files, strict=True)), form)
    else:
        pixels = folder.cached("data", public_images)["images"].numpy()
    labels = torch.tensor(manifest.labels, dtype=torch.long)
    return SiteData(
        pixels,
        labels,
        manifest.paths,
        manifest.labelled,
        manifest.trainable,
        manifest.files,
        manifest.digests,
        manifest.reviewed,
        manifest.votes,
        manifest.ballots,
        manifest.named_groups,
        manifest.units,
        manifest.spanning,
        manifest.look_alikes,
        manifest.answers,
    )


def feature_cache(order: Order, node: Node | None) -> FeatureCache | None:
    """Return where to keep the features for later runs. Those of a trained backbone never recur."""
    if not order.settings.backbone_is_frozen:
        return None
    return FeatureCache(node.cache_folder if node else cache_folder(), order.model)


def _manifest(train: Split, share: Share, target: Target) -> Manifest:
    order, trained, is_reviewed = share.order(), ~share.held_out, share.reviewed
    labels, has_units = (
        labels_of(train, share, order),
        any(x is not None for x in (train.groups, train.clusters, train.look_alikes)),
    )

    def listed(column: Texts | None) -> list[str]:
        return [] if column is None else list(column[share.rows[order]])

    return Manifest(
        paths=listed(train.paths),
        labels=share.given_labels[order].tolist(),
        labelled=int((trained & (share.given_labels != NO_LABEL)).sum()),
        trainable=int(trained.sum()),
        files=listed(train.files),
        digests=listed(train.digests),
        reviewed=tuple(
            ReviewedRow(
                row,
                int(share.labels_before[index]),
                bool(share.spot_checked[index]),
                bool(share.one_sided[index]),
            )
            for row, index in enumerate(order.tolist())
            if is_reviewed[index]
        ),
        votes=tuple(listed(train.votes)),
        ballots=() if train.ballots is None else tuple(map(tuple, labels.votes.tolist())),
        named_groups=() if train.groups is None else tuple(labels.named_groups.tolist()),
        units=tuple(share.units[order]) if has_units else (),
        look_alikes=tuple(look_alike_rows(train, share.rows[order]).tolist()),
        spanning=tuple(np.flatnonzero(share.spans_sites[order]).tolist()),
        answers=()
        if target.exclusive
        else tuple(share.answers[order][is_reviewed[order]].tolist()),
    )
