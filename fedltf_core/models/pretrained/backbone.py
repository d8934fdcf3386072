"""Build a pretrained backbone from its description alone, with no hub."""

import inspect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import RemovableHandle

from fedltf_core.errors import SettingsError, import_extra
from fedltf_core.hardware import total_memory
from fedltf_core.images.preprocessing import Interpolation

_COPIES_OF_WEIGHTS, _BYTES_PER_OBJECT = 2, 4096  # The network, and the weights for it.
_CODE_KEY = re.compile("^_|auto_map|custom_pipelines|implementation|remote_code|^use_kernels$")
_OUTSIDE_KEY = re.compile(
    r"pretrained|^backbone$|quantization|(^|_)(checkpoint|path|file|dir|url|hub|repo)(_|$)"
)


@dataclass(frozen=True)
class PretrainedSpec:
    """All that is needed to build the network again.

    Attributes:
        config: The library's own description of the network, as JSON.
        input_size: The side that the network is given, whatever the images' is.
        first_token: Take the class token, as the network's own classifier does.
        bgr: The channels are reversed, before `mean` and `std` apply.
        revision: The commit on the hub. A folder has none.
    """

    name: str
    library: Literal["timm", "transformers"]
    config: str
    input_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    features: int = 0
    first_token: bool = False
    bgr: bool = False
    revision: str | None = None


class PretrainedBackbone(nn.Module):
    """A backbone of timm or transformers.

    Takes pixels in [0, 1], grey or colour and of any size, as every backbone here does.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        spec: PretrainedSpec,
        network: nn.Module | None = None,
        *,
        interpolation: Interpolation = "bilinear",
    ) -> None:
        super().__init__()
        self._spec, self._interpolation = spec, interpolation
        # Never on the meta device: a library may compute buffers that it does not save.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]), _within_memory():
            self.network = _untrained(spec) if network is None else network
            for name, values in (("mean", spec.mean), ("std", spec.std)):
                self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)
        any_size = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        self._options: dict[str, Any] = {"interpolate_pos_encoding": True} if any_size else {}

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.network(self.prepared(pixels), **self._options, **self._patch_order(pixels))
        features: Tensor = outputs if self._spec.library == "timm" else self._pooled(outputs)
        return features

    def prepared(self, pixels: Tensor) -> Tensor:
        """Give pixels the size, the channels and the scale that the network was trained on."""
        spec = self._spec
        if pixels.shape[-1] != spec.input_size:
            pixels = self._resized(pixels)
        if len(spec.mean) == 1:
            pixels = pixels.mean(dim=1, keepdim=True)
        if spec.bgr:
            pixels = pixels.flip(1)
        return (pixels - self.mean) / self.std

    def _patch_order(self, pixels: Tensor) -> dict[str, Tensor]:
        """ViT-MAE shuffles its patches even when it masks none, unless it is given their order."""
        config: Any = getattr(self.network, "config", None)
        if getattr(config, "model_type", None) != "vit_mae" or config.mask_ratio:
            return {}
        patches = (self._spec.input_size // config.patch_size) ** 2
        return {"noise": torch.arange(patches, device=pixels.device).expand(pixels.shape[0], -1)}

    def _resized(self, pixels: Tensor) -> Tensor:
        size = (self._spec.input_size,) * 2
        if self._interpolation == "bilinear":
            return interpolate(pixels, size, mode="bilinear")
        if self._interpolation == "nearest":
            return interpolate(pixels, size, mode="nearest-exact")  # Plain "nearest" is shifted.
        # Only with `antialias` is the kernel Pillow's. It overshoots at edges, as bytes cannot.
        try:
            resized: Tensor = interpolate(pixels, size, mode="bicubic", antialias=True)
        except NotImplementedError:  # On MPS, up to PyTorch 2.7.
            resized = interpolate(pixels.cpu(), size, mode="bicubic", antialias=True).to(pixels)
        return resized.clamp(0, 1)

    def _pooled(self, outputs: Any) -> Any:
        if self._spec.first_token:
            return outputs.last_hidden_state[:, 0]
        if (pooled := getattr(outputs, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        hidden = outputs.last_hidden_state
        return hidden.mean(dim=(2, 3) if hidden.ndim == 4 else 1)


def outside_references(spec: PretrainedSpec) -> list[str]:
    """List the keys of the description that would have the library read a file or another model."""

    def found(value: object) -> Iterator[str]:
        if isinstance(value, list):
            for each in value:
                yield from found(each)
        elif isinstance(value, dict):
            for key, each in value.items():
                is_elsewhere = key == "architecture" and re.search("[:/]", str(each))
                if is_elsewhere or (each and _OUTSIDE_KEY.search(key) and not _is_plain(key, each)):
                    yield key
                yield from found(each)

    return list(found(_without_code(json.loads(spec.config))))


def _is_plain(key: str, value: object) -> bool:
    """Numbers name nothing, as in `drop_path_rate` or `pretrained_window_sizes`."""
    values = value if isinstance(value, list) else [value]
    return all(type(each) in (int, float) for each in values)


def _without_code(value: Any) -> Any:
    """Drop, at any depth, the keys that could have transformers fetch and run code."""
    if isinstance(value, list):
        return [_without_code(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_code(each) for key, each in value.items() if not _CODE_KEY.search(key)}


def _within_memory() -> RemovableHandle:
    """Stop a build that outgrows the machine, before the parameter too many is filled."""
    left = total_memory(torch.device("cpu")) / _COPIES_OF_WEIGHTS

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal left
        if (left := left - parameter.nbytes - _BYTES_PER_OBJECT) < 0:
            raise SettingsError("The backbone is too large for this machine. Choose a smaller one.")

    return register_module_parameter_registration_hook(count)


def _untrained(spec: PretrainedSpec) -> nn.Module:
    library, config = import_extra(spec.library, "pretrained"), json.loads(spec.config)
    if spec.library == "timm":
        build = library.model_entrypoint(config["architecture"])
        network = build(pretrained=False, **config["arguments"])
    else:
        described = library.AutoConfig.for_model(**_without_code(config))
        network = library.AutoModel.from_config(described, trust_remote_code=False)
    return cast(nn.Module, network.float().train())
