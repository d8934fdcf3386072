"""A site's images and given labels. True labels and the test set stop here."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from client_app.site_folder import SiteFolder, Tensors
from fedltf_core.data.dataset import NO_LABEL, Selection, Split, Texts
from fedltf_core.data.locate import cache_folder
from fedltf_core.data.own.cache import ImageCache
from fedltf_core.data.shares import Share, deal
from fedltf_core.data.sources import load_dataset
from fedltf_core.files import Stored
from fedltf_core.images import Pixels
from fedltf_core.protocol import Order


class Manifest(Stored):
    """What a site holds, fixed when a run starts.

    The rows are in three runs: `labelled` ones to train on, unlabelled ones up to `trainable`,
    and then those held out. A public data set has no `files` and no `digests`.
    """

    paths: list[str]
    labels: list[int]
    labelled: int
    trainable: int
    files: list[str]
    digests: list[str]


@dataclass(frozen=True)
class SiteData:
    """All that a task can see: uint8 images and given labels, in the manifest's order."""

    pixels: Pixels
    labels: Tensor
    paths: list[str]
    labelled: int
    trainable: int

    def __len__(self) -> int:
        return len(self.labels)

    def some(self, rows: Tensor) -> Pixels:
        return Selection(self.pixels, rows.numpy())

    def images(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.pixels[rows.numpy()])


def site_data(order: Order, folder: SiteFolder) -> SiteData:
    def dealt() -> tuple[Split, Share]:
        dataset = load_dataset(order.settings.data)
        return dataset.train, deal(dataset, order.settings, only=order.site)[order.site]

    def public_images() -> Tensors:
        train, share = dealt()
        return {"images": torch.from_numpy(train.images[share.rows])}

    if (manifest := Manifest.read(folder.manifest)) is None:
        manifest = manifest_of(*dealt())
        manifest.write(folder.manifest)
    if manifest.files:
        pixels: Pixels = _decoded(manifest, order, ImageCache(cache_folder()))
    else:
        pixels = folder.cached("data", public_images)["images"].numpy()
    labels = torch.tensor(manifest.labels)
    return SiteData(pixels, labels, manifest.paths, manifest.labelled, manifest.trainable)


def manifest_of(train: Split, share: Share) -> Manifest:
    run_of = np.where(share.held_out, 2, share.given_labels == NO_LABEL)
    order = np.argsort(run_of, kind="stable")

    def listed(column: Texts | None) -> list[str]:
        return [] if column is None else list(column[share.rows[order]])

    return Manifest(
        paths=listed(train.paths),
        labels=share.given_labels[order].tolist(),
        labelled=int((run_of == 0).sum()),
        trainable=int((run_of < 2).sum()),
        files=listed(train.files),
        digests=listed(train.digests),
    )


def _decoded(manifest: Manifest, order: Order, cache: ImageCache) -> Selection:
    form = order.model.preprocessing
    stored = cache.restored(dict(zip(manifest.digests, manifest.files, strict=True)), form)
    return cache.pixels([stored[digest].slot for digest in manifest.digests], form)
