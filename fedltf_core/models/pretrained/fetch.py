"""Get a pretrained backbone from the Hugging Face hub or a folder. Only the server does."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fedltf_core.errors import DataError, FedLTFError, SettingsError, import_extra
from fedltf_core.images.preprocessing import Interpolation
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LARGEST_DEFAULT_INPUT = 224
_HUB_SECONDS = 8
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_FILTERS: dict[str, Interpolation] = {
    "nearest": "nearest",
    "bicubic": "bicubic",
    "lanczos": "bicubic",
}
_SIDE = 64
# Black, the primaries, and a colour to check the result on. Grey takes the first value of each.
_COLOURS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (51, 153, 102))
_TOLERANCE = 1e-5  # Above float32's rounding, and far below one level in 255.


@dataclass(frozen=True)
class _Source:
    """A name on the hub, or a folder. `folder` holds its config.json in either case."""

    name: str
    folder: Path
    revision: str | None = None  # The commit, so that all its files are of one.

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "config.json").read_bytes()))


@dataclass(frozen=True)
class Normalisation:
    """A network is given `(pixels - mean) / std`, for pixels in [0, 1].

    Attributes:
        bgr: The channels are reversed first. `mean` and `std` are in the network's order.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


def fetch_pretrained(name: str, input_size: int | None) -> tuple[PretrainedSpec, dict[str, Tensor]]:
    """Return a backbone's description and weights.

    The default size is its own, but at most 224 px if it can take that.
    """
    with _loading(name):
        source = _source(name)
        is_timm = "architecture" in (config := source.config)
        native = (
            config.get("pretrained_cfg", config).get("input_size", [None])[-1] if is_timm else None
        )
    size = input_size or (native and min(_LARGEST_DEFAULT_INPUT, native))
    try:
        return _built(name, source, size)
    except FedLTFError as error:
        if not native or size == native:
            raise
        at_its_own = _built(name, source, native)  # It raises if the size was not the cause.
        if input_size:
            raise SettingsError(
                f"model.name={name} cannot take images of {size} px. It was trained at {native} "
                f"px, so set model.input_size={native}."
            ) from error
        return at_its_own


def _built(
    name: str, source: _Source, size: int | None
) -> tuple[PretrainedSpec, dict[str, Tensor]]:
    with _loading(name):
        build = _from_timm if "architecture" in source.config else _from_transformers
        spec, network = build(source, size)
    backbone = PretrainedBackbone(spec, network).eval()
    try:
        with torch.no_grad():
            features = backbone(torch.zeros(1, 3, spec.input_size, spec.input_size)).shape[1]
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise SettingsError(
            f"model.name={name} cannot take images of {spec.input_size} px ({error!s:.200}). "
            "Set data.image_size to the size that it was trained at, or name an image model."
        ) from error
    # A folder's path is no business of the sites, nor of whoever gets the model file.
    shown = source.name if source.revision else source.folder.name
    described = replace(spec, name=shown, revision=source.revision, features=features)
    return described, backbone.state_dict()


def processor_interpolation(name: str) -> Interpolation:
    """Return the filter that a backbone's own processor resizes with, or the nearest of ours."""
    with _loading(name):
        source = _source(name)
        if "architecture" in (config := source.config):
            named = config.get("pretrained_cfg", config).get("interpolation", "bicubic")
        else:
            resample = getattr(_processor(source), "resample", None)
            named = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    return _FILTERS.get(named, "bilinear")


def processor_warnings(name: str) -> list[str]:
    """Warn of a backbone that does not say how its images were prepared."""
    with _loading(name):
        source = _source(name)
        if "architecture" in source.config or _processor(source):
            return []
    return [
        f"model.name={name} has no image processor, so ImageNet's normalisation is a guess, and a "
        "wrong one costs accuracy. Save its processor beside it, with save_pretrained."
    ]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except FedLTFError:
        raise
    except Exception as error:  # The libraries and the hub's client share no base class.
        cause = " ".join(str(error).split()) or type(error).__name__  # Its end may say to log in.
        raise DataError(
            f"model.name={name} cannot be loaded ({cause:.700}). Give an image model's name on "
            "the Hugging Face hub, such as timm/resnet18.a1_in1k, or, without a network, a "
            "folder with its config.json and model.safetensors."
        ) from error


def _on_the_hub(name: str) -> tuple[str, str | None]:
    """Split `name@revision`, and give a name of timm's its owner."""
    name, _, revision = name.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")
    if "/" not in name:
        timm = import_extra("timm", "pretrained")
        known = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        name = str(known.hf_hub_id) if known and known.hf_hub_id else f"timm/{name}"
    return name, revision or None


def _source(name: str) -> _Source:
    if Path(name).is_absolute():
        return _Source(name, Path(name))
    name, revision = _on_the_hub(name)
    hub = import_extra("huggingface_hub", "pretrained")
    folder = Path(hub.hf_hub_download(name, "config.json", revision=revision)).parent
    return _Source(name, folder, folder.name)


def _processor(source: _Source) -> Any:
    """Return the library's own image processor, or None for a model that came without one."""
    unknown = source.revision and _unanswered_for_processor(source)
    transformers, folder = _transformers(), str(source.folder)
    try:
        transformers.ImageProcessingMixin.get_image_processor_dict(folder)
    except OSError as error:
        if error.__context__:  # A file is there, and cannot be read.
            raise
        if unknown:
            raise DataError(
                f"The hub did not say whether {source.name} has an image processor, and without "
                "it the images would be scaled wrongly. Try again, with a network."
            ) from None
        return None
    return transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)


def _unanswered_for_processor(source: _Source) -> bool:
    """Fetch the processor's files. Only the answer "not found" means that one is absent."""
    hub = import_extra("huggingface_hub", "pretrained")

    def unknown() -> list[str]:
        cached = partial(hub.try_to_load_from_cache, source.name, revision=source.revision)
        return [file for file in _PROCESSOR_FILES if cached(file) is None]

    # Without a network, the hub's client would retry for a minute on a file that it never had.
    if unknown() and hub_answers(f"{source.name}@{source.revision}"):
        for file in unknown():
            try:
                hub.hf_hub_download(source.name, file, revision=source.revision)
            except hub.errors.EntryNotFoundError as error:
                # A mirror's 404 lacks the hub's error code, and is raised as a lost connection.
                response = getattr(error, "response", getattr(error.__cause__, "response", None))
                if response is None or response.status_code != HTTPStatus.NOT_FOUND:
                    raise
        return False
    return bool(unknown())


def _transformers() -> Any:
    transformers = import_extra("transformers", "pretrained")
    transformers.logging.set_verbosity_error()  # It would list the classifier's unused weights.
    transformers.logging.disable_progress_bar()
    return transformers


def _normalisation(source: _Source, channels: int) -> Normalisation:
    if processor := _processor(source):
        return measure_normalisation(processor, channels)
    return Normalisation(_IMAGENET_MEAN, _IMAGENET_STD)


def _from_timm(source: _Source, input_size: int | None) -> tuple[PretrainedSpec, nn.Module]:
    timm, config = import_extra("timm", "pretrained"), source.config
    trained_with, size = config.get("pretrained_cfg", config), input_size or _LARGEST_DEFAULT_INPUT
    arguments = {
        "num_classes": 0,
        **({"img_size": size} if trained_with.get("fixed_input_size") else {}),
    }
    name = (
        f"hf-hub:{source.name}@{source.revision}" if source.revision else f"local-dir:{source.name}"
    )
    network = timm.create_model(name, pretrained=True, **arguments)
    described = {
        "architecture": config["architecture"],
        "arguments": {**(config.get("model_args") or {}), **arguments},
    }
    mean, std = (tuple(network.pretrained_cfg[key]) for key in ("mean", "std"))
    return PretrainedSpec(source.name, "timm", json.dumps(described), size, mean, std), network


def _from_transformers(source: _Source, input_size: int | None) -> tuple[PretrainedSpec, nn.Module]:
    transformers = _transformers()
    full_config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    config = getattr(full_config, "vision_config", full_config)
    if hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # Masking is for its pretraining, yet stays on in eval mode.
    network, loading = transformers.AutoModel.from_pretrained(
        source.name,
        revision=source.revision or "main",
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        use_kernels=False,
    )
    if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"its weights lack {min(missing)}")
    normalisation = _normalisation(source, getattr(config, "num_channels", 3))
    native_size = getattr(network.config, "image_size", None)
    described = {
        key: value
        for key, value in network.config.to_dict().items()
        if not key.startswith("_") and key not in ("id2label", "label2id")
    }
    spec = PretrainedSpec(
        name=source.name,
        library="transformers",
        config=json.dumps(described),
        input_size=input_size
        or min(_LARGEST_DEFAULT_INPUT, native_size if isinstance(native_size, int) else 224),
        mean=normalisation.mean,
        std=normalisation.std,
        bgr=normalisation.bgr,
        first_token=bool(loading["missing_keys"]) or _classifies_by_first_token(network),
    )
    return spec, network


def _classifies_by_first_token(network: Any) -> bool:
    """No classifier uses a ViT's dense pooler, so it is often saved as it was initialised."""
    has_dense_pooler = hasattr(getattr(network, "pooler", None), "dense")
    return has_dense_pooler or network.config.model_type == "vit_msn"


def is_cached(name: str, files: Iterable[str] = ("config.json",)) -> bool:
    """Say whether the hub's cache holds those files of a model."""
    with suppress(SettingsError, ValueError):
        hub = import_extra("huggingface_hub", "pretrained")
        name, revision = _on_the_hub(name)
        found = (hub.try_to_load_from_cache(name, file, revision=revision) for file in files)
        return all(isinstance(each, str) for each in found)
    return False


def hub_answers(name: str) -> bool:
    """Say whether a model can be downloaded now. A download itself would retry for minutes."""
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        name, revision = _on_the_hub(name)
        url = hub.hf_hub_url(name, "config.json", revision=revision)
        hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS)
    except Exception:  # The hub's errors and its HTTP client's share no base class.
        return False
    return True


def measure_normalisation(processor: Any, channels: int) -> Normalisation:
    """Return what the processor does to each pixel, or raise a ValueError if it does more.

    Its files do not say. A class has defaults of its own, and may flip the channels, skip the
    normalisation or divide twice.
    """
    colours = torch.tensor(_COLOURS)[:, :channels]
    outputs = torch.stack([_processed(processor, each) for each in colours.tolist()])
    pixels, black = colours.double() / 255, outputs[0]
    gains = (outputs[1 : 1 + channels] - black).sum(dim=0)
    for bgr in (False, True):
        expected = black + gains * (pixels.flip(1) if bgr else pixels)
        if gains.all() and ((outputs - expected) / gains).abs().max() < _TOLERANCE:
            return Normalisation(
                _as_stated(-black / gains, getattr(processor, "image_mean", None)),
                _as_stated(1 / gains, getattr(processor, "image_std", None)),
                bgr,
            )
    raise ValueError(f"its {type(processor).__name__} does more than scale and shift each channel")


def _processed(processor: Any, colour: list[int]) -> Tensor:
    """Return the middle pixel, which no padding reaches; shape (channels,)."""
    image = Image.new("L" if len(colour) == 1 else "RGB", (_SIDE, _SIDE), tuple(colour))
    batch: Tensor | None = processor(image, return_tensors="pt").get("pixel_values")
    if batch is None or batch.shape[:-2] != (1, len(colour)):
        raise ValueError(f"its {type(processor).__name__} does not give one plain image")
    return batch[0, :, batch.shape[2] // 2, batch.shape[3] // 2].double()


def _as_stated(measured: Tensor, stated: Any) -> tuple[float, ...]:
    """Prefer the processor's own figures where they hold, since those carry no rounding."""
    if stated is not None:
        exact = torch.tensor(stated, dtype=torch.float64).flatten()
        if len(exact) in (1, len(measured)) and (exact - measured).abs().max() < _TOLERANCE:
            measured = exact.expand(len(measured))
    return tuple(measured.tolist())
