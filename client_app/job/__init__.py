"""What a task is handed: its order, the site's data, and the means to train."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from client_app.site.data import SiteData, site_data, write_manifest
from client_app.site.folder import SiteFolder, Tensors
from client_app.site.node import Node
from fedltf_core.hardware import ModuleT, choose_hardware
from fedltf_core.models import Network, blank
from fedltf_core.seeds import derive_seed
from fedltf_core.settings.phases import Phase, PhaseSettings
from fedltf_core.training.loop import train_locally
from fedltf_core.training.memory import total_memory
from fedltf_core.wire.codecs import Bf16DeltaCodec
from fedltf_core.wire.protocol import Models, Order, Report
from fedltf_core.wire.weights import Weights, pack, unpack

PhaseT = TypeVar("PhaseT", bound=Phase)

_MOST_RESIDENT_BYTES = 2**31  # They pass through the host's memory in one piece.


class Job:
    def __init__(
        self,
        order: Order,
        models: Models,
        frozen_digests: Mapping[str, str],
        node: Node | None,
        folder: SiteFolder,
    ) -> None:
        self.order = order
        self.models = models
        self.node = node
        self.folder = folder
        device = (node and node.device) or order.settings.device
        self.hardware = choose_hardware(device, order.settings.precision)
        self.notes: list[str] = []
        self._frozen_digests = frozen_digests
        self._resident_images: Tensor | None = None

    @cached_property
    def data(self) -> SiteData:
        return site_data(self.order, self.node, self.folder)

    def write_manifest(self) -> str:
        """Fix the site's list of images and labels for the run, and return its hash."""
        return write_manifest(self.order, self.node, self.folder, self.notes).digest(
            self.order.run_id
        )

    def phase(self, kind: type[PhaseT]) -> PhaseT:
        settings = self.order.settings.phases[self.order.phase]
        assert isinstance(settings, kind)
        return settings

    def generator(self, purpose: str) -> torch.Generator:
        """Return a CPU generator, so that draws are the same whichever device trains."""
        return torch.Generator().manual_seed(self.seed(purpose))

    def seed(self, purpose: str) -> int:
        order = self.order
        return derive_seed(order.settings.seed, purpose, order.site, order.phase, order.round)

    @property
    def images(self) -> int:
        """How many of the site's first rows this task trains on."""
        return self.data.labelled if self.order.labelled_only else self.data.trainable

    @property
    def min_images(self) -> int:
        """The fewest images that a statistic may rest on. The run cannot lower a site's own."""
        return max(
            self.order.settings.federation.min_images, self.node.min_images if self.node else 1
        )

    def common_enough(self, labels: Tensor) -> Tensor:
        """Say which of the labels are of a class that has `min_images` among them."""
        return labels.bincount()[labels] >= self.min_images

    def pixels(self, rows: Tensor) -> Tensor:
        if self._resident_images is None:
            return self.hardware.pixels(self.data.images(rows.cpu()))
        return self.hardware.pixels(self._resident_images[self.hardware.move(rows)])

    def labels(self, rows: Tensor) -> Tensor:
        return self._resident_labels[self.hardware.move(rows)]

    @cached_property
    def _resident_labels(self) -> Tensor:
        return self.hardware.move(self.data.labels)

    def _bring_images_to_device(self, settings: PhaseSettings) -> None:
        """A CPU reads them from their file, batch by batch, and so does a GPU if they are many."""
        device, size = self.hardware.device, self.images * math.prod(self.data.pixels.shape[1:])
        worth_it = device.type != "cpu" and settings.views and not settings.max_batches
        if worth_it and size <= min(_MOST_RESIDENT_BYTES, total_memory(device) / 8):
            self._resident_images = self.data.images(torch.arange(self.images)).to(device)

    def given_labels(self) -> Tensor:
        """Return a copy of the labels that this task trains on, on the device."""
        return self.labels(torch.arange(self.images))

    def label_shares(self) -> Tensor:
        """Return each class's share of the given labels. An absent class counts as one image."""
        counts = self.given_labels().bincount(minlength=len(self.order.model.classes)).clamp_min(1)
        return counts / counts.sum()

    def logits(self, network: nn.Module, rows: Tensor) -> Tensor:
        return self.hardware.forward(network, self.pixels(rows))

    def outputs(self, module: nn.Module) -> Tensor:
        """Return what a module gives, in eval mode, for the plain images of this task."""
        training = module.training
        outputs = self.hardware.outputs(module, self.data.subset(torch.arange(self.images)))
        module.train(training)
        return outputs.to(self.hardware.device)

    def received(self, name: str = "network") -> Network:
        """Return a whole network that came with the order."""
        return self.loaded(self.network, self.models[name])

    def network(self) -> Network:
        return Network(self.order.model)

    def backbone(self) -> nn.Module:
        return self.network().backbone

    def head(self, features: int) -> nn.Linear:
        """Return the last layer that came with the order."""
        classes = len(self.order.model.classes)
        return self.loaded(lambda: nn.Linear(features, classes), self.models["head"])

    def loaded(self, build: Callable[[], ModuleT], weights: Weights) -> ModuleT:
        """Build a module on the device, holding the given weights."""
        module = self.hardware.place(blank(build))
        unpack(weights, module)
        return module

    def frozen(self, name: str, build: Callable[[], ModuleT]) -> ModuleT:
        weights = self.folder.frozen(self._frozen_digests[name])
        assert weights is not None
        return self.loaded(build, weights)

    def frozen_outputs(
        self, name: str, build: Callable[[], nn.Module], only: Tensor | None = None
    ) -> Tensor:
        """Return a frozen input's output for every plain image. It is computed only once.

        With `only`, return those rows; unless all are known by then, no others are computed.
        """
        key, hardware = f"{self._frozen_digests[name]}-outputs", self.hardware

        def compute(rows: Tensor) -> Tensors:
            return {"outputs": hardware.outputs(self.frozen(name, build), self.data.subset(rows))}

        if only is not None and not self.folder.has_cached(key):
            return compute(only)["outputs"].to(hardware.device)
        outputs = self.folder.cached(key, lambda: compute(torch.arange(len(self.data))))["outputs"]
        return (outputs if only is None else outputs[only]).to(hardware.device)

    def remembered(self) -> Weights | None:
        """Return the state of the site's last round that counted, if it has one."""
        if (last := self.order.last_state) is None:
            return None
        state = self.folder.state(*last)
        if state is None:
            self.notes.append(f"its state of round {last[1]} is gone; it starts afresh")
        return state

    def remember(self, state: Weights) -> None:
        order = self.order
        self.folder.keep_state(order.phase, order.round, state, fallbacks=order.state_rounds)

    def train(
        self,
        module: nn.Module,
        batch_loss: Callable[[Tensor], Tensor],
        after_step: Callable[[], None] | None = None,
        before_epoch: Callable[[int], None] | None = None,
        *,
        cpu_rows: bool = False,
    ) -> float:
        settings = self.phase(PhaseSettings)
        self._bring_images_to_device(settings)
        on_device = not cpu_rows and (self._resident_images is not None or not settings.views)
        return train_locally(
            module,
            batch_loss,
            images=self.images,
            settings=settings,
            round_number=self.order.place_in_schedule or self.order.round,
            generator=self.generator("batches"),
            after_step=after_step,
            before_epoch=before_epoch,
            rows_on=self.hardware.device if on_device else None,
        )

    def report(self, modules: Mapping[str, nn.Module], /, **statistics: ArrayLike) -> Report:
        return Report(
            images=self.images,
            models={name: self._packed(name, module) for name, module in modules.items()},
            statistics={name: np.asarray(value, np.float64) for name, value in statistics.items()},
            notes=self.notes,
        )

    def _packed(self, name: str, module: nn.Module) -> Weights:
        if self.order.settings.federation.half_precision:
            return Bf16DeltaCodec.of(module, self.models[name]).halved(pack(module))
        return pack(module)
