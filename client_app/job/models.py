"""Build the modules that an order sends or names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from client_app.site.data import SiteData
from client_app.site.folder import SiteStore, Tensors
from fedltf_core.hardware import Hardware, ModuleT
from fedltf_core.models import ModelSpec, Network, build_uninitialised
from fedltf_core.seeds import seeded_layers
from fedltf_core.storage.feature_cache import FeatureCache
from fedltf_core.wire.protocol import Models
from fedltf_core.wire.weights import Weights, unpack


class OneAtATime(nn.Module):
    """Gives each image a batch of its own, and the same random draws.

    In a batch, a layer may use the batch's statistics, and an image's place can change the
    rounding. Either would let one image move the features of many.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> Tensor:
        """Take shape (batch, channels, side, side), and return shape (batch, features)."""
        features = []
        for image in pixels.split(1):
            with seeded_layers(pixels.device, 0):
                features.append(self.backbone(image.clone()))  # A copy is always aligned alike.
        return torch.cat(features)


@dataclass(frozen=True)
class ReceivedModels:
    """The `weights` that came with the order, by name. Each module is built on the device."""

    spec: ModelSpec
    weights: Models
    hardware: Hardware

    def network(self, name: str = "network") -> Network:
        """Return a whole network with the weights that were sent under this name."""
        return self.load(self.new_network, self.weights[name])

    def head(self, features: int) -> nn.Linear:
        """Return the last layer that was sent, for that number of features."""
        return self.load(lambda: nn.Linear(features, len(self.spec.classes)), self.weights["head"])

    def tensors(self, name: str) -> Tensors:
        """Return the plain arrays that were sent under this name, on the CPU; none if none were."""
        return {key: torch.tensor(x) for key, x in self.weights.get(name, {}).items()}

    def load(self, build: Callable[[], ModuleT], weights: Weights) -> ModuleT:
        """Build any module, and put the given weights into it."""
        module = self.empty(build)
        unpack(weights, module)
        return module

    def empty(self, build: Callable[[], ModuleT]) -> ModuleT:
        """Build any module, with weights that are yet to be loaded."""
        return self.hardware.place(build_uninitialised(build))

    def new_network(self) -> Network:
        """Build the run's architecture, for `load` to fill."""
        return Network(self.spec)

    def new_backbone(self) -> nn.Module:
        return self.new_network().backbone


@dataclass(frozen=True)
class FrozenModels:
    """The models that stay fixed for a phase. The site's folder holds each under its digest.

    `feature_cache` keeps the encoder's features for later runs, if those can use them. With
    `one_at_a_time`, no image's outputs depend on another image.
    """

    digests: Mapping[str, str]
    received: ReceivedModels
    folder: SiteStore
    data: SiteData
    feature_cache: FeatureCache | None = None
    one_at_a_time: bool = False

    def encoder(self) -> nn.Module:
        """Return the backbone that the strategy's `frozen` names as `encoder`."""
        return self._module("encoder", self.received.new_backbone)

    def features(self, rows: Tensor | None = None) -> Tensor:
        """Return the encoder's features of all the site's images, shape (images, features).

        They are computed once, and kept. With `rows`, return only those; unless all are known by
        then, no others are computed.
        """
        return self._outputs("encoder", self.received.new_backbone, rows)

    def teacher_logits(self) -> Tensor:
        """Return the teacher's logits for all the site's images, shape (images, classes)."""
        return self._outputs("teacher", self.received.new_network, None)

    def load_into(self, module: nn.Module, name: str) -> None:
        """Give a module the weights that the strategy's `frozen` has under this name."""
        weights = self.folder.frozen(self.digests[name])
        assert weights is not None
        unpack(weights, module)

    def outputs_of(self, module: nn.Module, key: str, *, keep: bool) -> Tensor:
        """Return a fixed module's outputs for all images, on the CPU. `key` names its weights."""
        key = f"{key}-outputs"

        def compute() -> Tensors:
            images = self.data.subset(torch.arange(len(self.data)))
            return {"outputs": self.received.hardware.outputs(module, images)}

        is_kept = keep or self.folder.has_cached(key)
        return (self.folder.cached(key, compute) if is_kept else compute())["outputs"]

    def _module(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        module = self.received.empty(build)
        self.load_into(module, name)
        return module

    def _outputs(self, name: str, build: Callable[[], nn.Module], only: Tensor | None) -> Tensor:
        digest = self.digests[name] + ("-one-at-a-time" if self.one_at_a_time else "")
        key, hardware = f"{digest}-outputs", self.received.hardware

        def module() -> nn.Module:
            built = self._module(name, build)
            return OneAtATime(built) if self.one_at_a_time else built

        def compute(rows: Tensor) -> Tensors:
            images = self.data.subset(rows)
            if not (name == "encoder" and self.feature_cache and self.data.digests and len(rows)):
                return {"outputs": hardware.outputs(module(), images)}
            features = self.feature_cache.features(
                images,
                [self.data.digests[row] for row in rows.tolist()],
                backbone=module,
                weights_digest=digest,
                hardware=hardware,
            )
            return {"outputs": features}

        if only is not None and not self.folder.has_cached(key):
            return compute(only)["outputs"].to(hardware.device)
        outputs = self.folder.cached(key, lambda: compute(torch.arange(len(self.data))))["outputs"]
        return (outputs if only is None else outputs[only]).to(hardware.device)
