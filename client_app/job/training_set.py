"""The rows that one task trains on, served on the device."""

import math
from functools import cached_property

import torch
from torch import Tensor, nn

from client_app.site.data import SiteData
from fedltf_core.hardware import Hardware, total_memory
from fedltf_core.training.learner import Rows

_MOST_RESIDENT_BYTES = 2**31  # They pass through the host's memory in one piece.


class TrainingSet:
    """The first `size` rows of a site's data. `rows` are row numbers, shape (batch,)."""

    def __init__(self, data: SiteData, size: int, classes: int, hardware: Hardware) -> None:
        self._data, self._size, self._classes, self._hardware = data, size, classes, hardware
        self._resident_images: Tensor | None = None

    def __len__(self) -> int:
        return self._size

    def pixels(self, rows: Tensor) -> Tensor:
        """Return floats in [0, 1], shape (batch, channels, side, side)."""
        if self._resident_images is None:
            return self._hardware.pixels(self._data.images(rows.cpu()))
        return self._hardware.pixels(self._resident_images[self._hardware.move(rows)])

    def images(self, *, all_needed: bool) -> Rows:
        """Return the uint8 images as a step's input. They go to a GPU whole if that pays."""
        if all_needed and self._resident_images is None:
            self.keep_on_device()
        return self._data.images if self._resident_images is None else self._resident_images

    def labels(self, rows: Tensor) -> Tensor:
        """Return the given labels, shape (batch,)."""
        return self._resident_labels[self._hardware.move(rows)]

    def all_labels(self) -> Tensor:
        """Return a copy of the given labels, shape (size,)."""
        return self.labels(torch.arange(self._size))

    @cached_property
    def reviewed(self) -> Tensor:
        """Marks the labels that no method may drop or replace, shape (size,)."""
        return self._hardware.move(self._data.reviewed.mask[: self._size])

    @property
    def has_reviews(self) -> bool:
        return bool(self._data.reviewed.mask[: self._size].any())

    def keep_reviewed(self, labels: Tensor) -> Tensor:
        """Undo a method's changes to reviewed labels. Takes and returns shape (size,)."""
        return torch.where(self.reviewed, self.all_labels(), labels)

    def weights(self) -> Tensor:
        """Make reviewed labels count for more; shape (size,). A mean of 1 keeps the steps' size."""
        weights = self._data.reviewed[: self._size].weights()
        return self._hardware.move(weights / weights.mean())

    def class_prior(self) -> Tensor:
        """Return each class's share of the labels, shape (classes,). An absent one counts once."""
        counts = self.all_labels().bincount(minlength=self._classes).clamp_min(1)
        return counts / counts.sum()

    def forward(self, module: nn.Module, rows: Tensor) -> Tensor:
        """Run a module on a batch, with gradients. The result is fp32, shape (batch, outputs)."""
        return self._hardware.forward(module, self.pixels(rows))

    def outputs(self, module: nn.Module) -> Tensor:
        """Run a module on every row, in eval mode and without gradients; shape (size, outputs)."""
        training = module.training
        outputs = self._hardware.outputs(module, self._data.subset(torch.arange(self._size)))
        module.train(training)
        return outputs.to(self._hardware.device)

    def keep_on_device(self) -> bool:
        """Copy the images to a GPU if they fit, and say whether they are there.

        A CPU reads them from their file, batch by batch, and so does a GPU if they are many.
        """
        device, size = self._hardware.device, self._size * math.prod(self._data.pixels.shape[1:])
        if device.type != "cpu" and size <= min(_MOST_RESIDENT_BYTES, total_memory(device) / 8):
            self._resident_images = self._data.images(torch.arange(self._size)).to(device)
        return self._resident_images is not None

    @cached_property
    def _resident_labels(self) -> Tensor:
        return self._hardware.move(self._data.labels)
