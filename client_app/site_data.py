"""A site's images and given labels. True labels and the test set stop here."""

from dataclasses import dataclass

import torch
from torch import Tensor

from client_app.site_folder import SiteFolder, Tensors
from fedltf_core.data.shares import deal
from fedltf_core.data.sources import load_dataset
from fedltf_core.protocol import Order


@dataclass(frozen=True)
class SiteData:
    """All that a task can see: uint8 images (count, channels, side, side) and given labels."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)


def site_data(order: Order, folder: SiteFolder) -> SiteData:
    def take_share() -> Tensors:
        dataset = load_dataset(order.settings.data)
        share = deal(dataset, order.settings, only=order.site)[order.site]
        return {
            "images": torch.from_numpy(dataset.train.images[share.rows]),
            "labels": torch.from_numpy(share.given_labels),
        }

    # A site's folder belongs to one run, whose data does not change.
    return SiteData(**folder.cached("data", take_share))
