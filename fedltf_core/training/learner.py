"""What a task gives the training loop: a learner, its inputs, and their random views and blends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fedltf_core.hardware import to_device
from fedltf_core.images.augment import apply_view, draw_view
from fedltf_core.settings.phases.base import AugmentedSettings
from fedltf_core.training.winograd import winograd_layers

Batch = Mapping[str, Tensor]  # A step's rows, draws and constants by name, all on the device.
# A tensor of shape (images, ...) on the device or the CPU, or a function that reads some rows.
Rows = Tensor | Callable[[Tensor], Tensor]
Draw = Callable[[int], Mapping[str, Tensor]]


class Learner(ABC):
    """A module and its loss. Unless it is a `RowLearner`, it serves all of a phase's sites.

    A CUDA graph repeats the kernels of one call to `loss` and `after_step`, and none of their
    Python. So whatever differs between sites, rounds or steps must come in the batch. They may
    not read a value back, draw on the CPU, or make a shape that depends on the data.

    Attributes:
        module: Its parameters are trained, except those with `requires_grad=False`.
        lr_factors: Multiply the learning rate for some of its parameters.
        eval_layers: Those of its layers that stay in eval mode while it trains.
        measures: Detached scalars that `loss` sets in every step. A round reports their means.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.lr_factors: dict[Tensor, float] = {}
        self.eval_layers: list[nn.Module] = []
        self.measures: dict[str, Tensor] = {}

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Return one loss per row, shape (batch,). The batch's tensors must stay as they are."""

    def freeze_batch_norm(self) -> None:
        norms = nn.BatchNorm1d | nn.BatchNorm2d
        self.eval_layers = [layer for layer in self.module.modules() if isinstance(layer, norms)]

    def before_epoch(self) -> None:
        """Act before each epoch. No graph records this."""
        return

    def after_step(self) -> None:
        """Act after each optimiser step."""
        return

    def other_state(self) -> list[Tensor]:
        """List the tensors outside `module` that a step changes. It must do so in place."""
        return []

    @contextmanager
    def training(self) -> Iterator[None]:
        """Set the layers up for training, inside the block only."""
        with training_mode(self.module), winograd_layers(self.module):
            for layer in self.eval_layers:
                layer.eval()
            yield


@contextmanager
def training_mode(module: nn.Module) -> Iterator[None]:
    """Put every layer in training mode, inside the block only."""
    before = [(layer, layer.training) for layer in module.modules()]
    module.train()
    try:
        yield
    finally:
        for layer, training in before:
            layer.training = training


@dataclass(frozen=True)
class Inputs:
    """One site's inputs for one round. The names are those in the batch, and must all differ.

    Attributes:
        images: How many rows there are.
        rows: What each image has, such as its pixels or its label. Any row named `weights`
            multiplies its loss.
        constants: What all the round's steps share, such as a transition matrix.
        draw: Takes a batch's size, and returns that step's random numbers: fp32, on the CPU, and
            of any shape that follows from the size. It is called for a whole epoch in advance.
    """

    images: int
    rows: Mapping[str, Rows]
    constants: Mapping[str, Tensor] = field(default_factory=dict)
    draw: Draw | None = None


class InputBuffers:
    """Tensors that stay in one place on the device. A short batch uses the start of each."""

    def __init__(self, batch_size: int, device: torch.device) -> None:
        self._batch_size, self._device = batch_size, device
        self._buffers: dict[str, Tensor] = {}

    def batches(self, inputs: Inputs, epoch: Sequence[Tensor]) -> Iterator[Batch]:
        """Fill the buffers for each step in turn. `epoch` has the steps' row numbers."""
        sizes = [len(rows) for rows in epoch]
        epoch_on_device = to_device(torch.cat(list(epoch)), self._device).split(sizes)
        constants = {name: self._copied(name, each) for name, each in inputs.constants.items()}
        draws = self._draws(inputs.draw, sizes) if inputs.draw else [{} for _ in sizes]
        for rows, on_device, drawn in zip(epoch, epoch_on_device, draws, strict=True):
            batch = {n: self._gathered(n, each, rows, on_device) for n, each in inputs.rows.items()}
            # A short batch is never replayed, so its draws can stay where they are.
            if len(rows) == self._batch_size:
                drawn = {name: self._copied(name, each) for name, each in drawn.items()}
            yield batch | drawn | constants

    def _draws(self, draw: Draw, sizes: list[int]) -> list[dict[str, Tensor]]:
        """Draw for every step, and move it all to the device in one copy."""
        steps = [draw(size) for size in sizes]
        flat = [each.reshape(-1) for step in steps for each in step.values()]
        if not flat:
            return [{} for _ in sizes]
        if any(each.dtype != torch.float32 for each in flat):
            raise TypeError("a step's draws must all be fp32")
        moved = iter(to_device(torch.cat(flat), self._device).split([len(each) for each in flat]))
        return [{n: next(moved).view(each.shape) for n, each in step.items()} for step in steps]

    def _gathered(self, name: str, source: Rows, rows: Tensor, on_device: Tensor) -> Tensor:
        if isinstance(source, Tensor) and source.device.type == self._device.type:
            return torch.index_select(source, 0, on_device, out=self._rows(name, source, len(rows)))
        values = source[rows] if isinstance(source, Tensor) else source(rows)
        return self._rows(name, values, len(rows)).copy_(to_device(values, self._device))

    def _rows(self, name: str, like: Tensor, count: int) -> Tensor:
        buffer = self._buffer(name, (self._batch_size, *like.shape[1:]), like.dtype)
        return buffer if count == self._batch_size else buffer[:count]

    def _copied(self, name: str, values: Tensor) -> Tensor:
        return self._buffer(name, values.shape, values.dtype).copy_(to_device(values, self._device))

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        buffer = self._buffers.get(name)
        if buffer is None or buffer.shape != shape or buffer.dtype != dtype:
            self._buffers[name] = buffer = torch.empty(shape, dtype=dtype, device=self._device)
        return buffer


def augmentation_draws(settings: AugmentedSettings, channels: int, seed: int) -> Draw:
    """Return the `draw` of a round, which adds `view` and `lam` to each batch."""
    views, blends = torch.Generator().manual_seed(seed), np.random.default_rng(seed)

    def draw(count: int) -> dict[str, Tensor]:
        drawn = {}
        if settings.augment.is_on:
            drawn["view"] = draw_view(count, channels, settings.augment, views)
        if settings.mixup:
            lam = torch.from_numpy(blends.beta(settings.mixup, settings.mixup, count)).float()
            drawn["lam"] = lam.maximum(1 - lam)
        return drawn

    return draw


def viewed(pixels: Tensor, batch: Batch) -> Tensor:
    """Take the drawn view of each image; shape (batch, channels, side, side), in [0, 1]."""
    return apply_view(pixels, batch["view"]) if "view" in batch else pixels


def blended(inputs: Tensor, batch: Batch) -> Tensor:
    """Blend each row with the one before it. Pixels serve, and so do a layer's outputs.

    This is mixup (Zhang et al., 2018).
    """
    if "lam" not in batch:
        return inputs
    return inputs.roll(1, 0).lerp(inputs, batch["lam"].view(-1, *[1] * (inputs.ndim - 1)))


def blended_loss(loss: Callable[[Tensor, Batch], Tensor], logits: Tensor, batch: Batch) -> Tensor:
    """Score each row's label on both blends that hold its image, by its share of each.

    `loss` takes logits (batch, classes) and the batch. It and the result have shape (batch,).
    """
    if "lam" not in batch:
        return loss(logits, batch)
    lam = batch["lam"]
    return lam * loss(logits, batch) + (1 - lam).roll(-1) * loss(logits.roll(-1, 0), batch)
