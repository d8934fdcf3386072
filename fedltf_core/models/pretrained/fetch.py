"""Get a pretrained backbone from the Hugging Face hub or a folder. Only the server does."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fedltf_core.errors import DataError, FedLTFError, SettingsError
from fedltf_core.extras import import_extra
from fedltf_core.images.preprocessing import Interpolation
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec
from fedltf_core.models.pretrained.processor import Normalisation, measure_normalisation
from fedltf_core.settings.schema import READER_VERSION

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LARGEST_DEFAULT_INPUT = 224
_HUB_SECONDS = 8
_FILTERS: dict[str, Interpolation] = {
    "nearest": "nearest",
    "bicubic": "bicubic",
    "lanczos": "bicubic",
}


def fetch_pretrained(
    name: str, input_size: int | None, reader_version: int = READER_VERSION
) -> tuple[PretrainedSpec, dict[str, Tensor]]:
    """Return a backbone's description and weights. Its native size is the default, up to 224.

    `reader_version` is `data.reader_version`: a run keeps the preprocessing that it began with.
    """
    with _loading(name):
        source = _source(name)
        config = _json_file(source, "config.json")
        if "architecture" in config:
            spec, network = _from_timm(source, config, input_size)
        else:
            spec, network = _from_transformers(source, input_size, reader_version)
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
    shown = Path(source).name if Path(source).is_absolute() else source
    return replace(spec, name=shown, features=features), backbone.state_dict()


def processor_interpolation(name: str) -> Interpolation:
    """Return the filter that a backbone's own processor resizes with, or the nearest of ours."""
    with _loading(name):
        source = _source(name)
        config = _json_file(source, "config.json")
        if "architecture" in config:
            named = config.get("pretrained_cfg", config).get("interpolation", "bicubic")
        else:
            resample = getattr(_processor(source), "resample", None)
            named = "bilinear" if resample is None else Image.Resampling(resample).name.lower()
    return _FILTERS.get(named, "bilinear")


def processor_warnings(name: str) -> list[str]:
    """Warn of a backbone that does not say how its images were prepared."""
    with _loading(name):
        source = _source(name)
        if "architecture" in _json_file(source, "config.json") or _processor(source):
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
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise DataError(
            f"model.name={name} cannot be loaded ({cause:.300}). Give an image model's name on "
            "the Hugging Face hub, such as timm/resnet18.a1_in1k, or, without a network, a "
            "folder with its config.json and model.safetensors."
        ) from error


def _source(name: str) -> str:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" in name or Path(name).is_absolute():
        return name
    timm = import_extra("timm", "pretrained")
    known = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return str(known.hf_hub_id) if known and known.hf_hub_id else f"timm/{name}"


def _json_file(source: str, name: str) -> dict[str, Any]:
    if Path(source).is_absolute():
        file = Path(source, name)
    else:
        file = Path(import_extra("huggingface_hub", "pretrained").hf_hub_download(source, name))
    return dict(json.loads(file.read_bytes()))


def _processor(source: str) -> Any:
    """Return the library's own image processor, or None for a model that came without one."""
    transformers = _transformers()
    # Without a network, the hub's client would retry for a minute on a file that it never had.
    offline = Path(source).is_absolute() or not hub_answers(source)
    try:
        transformers.ImageProcessingMixin.get_image_processor_dict(source, local_files_only=offline)
    except OSError as error:
        if error.__context__:  # A file is there, and cannot be read.
            raise
        return None
    return transformers.AutoImageProcessor.from_pretrained(
        source, local_files_only=offline, trust_remote_code=False
    )


def _transformers() -> Any:
    transformers = import_extra("transformers", "pretrained")
    transformers.logging.set_verbosity_error()  # It would list the classifier's unused weights.
    transformers.logging.disable_progress_bar()
    return transformers


def _normalisation(source: str, channels: int, reader_version: int) -> Normalisation:
    written: dict[str, Any] = {}
    if reader_version == 1:  # Those runs went by two keys of one file.
        with suppress(FileNotFoundError):
            written = _json_file(source, "preprocessor_config.json")
    elif processor := _processor(source):
        return measure_normalisation(processor, channels)
    return Normalisation(
        tuple(written.get("image_mean", _IMAGENET_MEAN)),
        tuple(written.get("image_std", _IMAGENET_STD)),
    )


def _from_timm(
    source: str, config: dict[str, Any], input_size: int | None
) -> tuple[PretrainedSpec, nn.Module]:
    timm = import_extra("timm", "pretrained")
    trained_with = config.get("pretrained_cfg", config)
    size = input_size or min(_LARGEST_DEFAULT_INPUT, trained_with.get("input_size", [224])[-1])
    arguments = {
        "num_classes": 0,
        **({"img_size": size} if trained_with.get("fixed_input_size") else {}),
    }
    prefix = "local-dir" if Path(source).is_absolute() else "hf-hub"
    network = timm.create_model(f"{prefix}:{source}", pretrained=True, **arguments)
    described = {
        "architecture": config["architecture"],
        "arguments": {**(config.get("model_args") or {}), **arguments},
    }
    mean, std = (tuple(network.pretrained_cfg[key]) for key in ("mean", "std"))
    return PretrainedSpec(source, "timm", json.dumps(described), size, mean, std), network


def _from_transformers(
    source: str, input_size: int | None, reader_version: int
) -> tuple[PretrainedSpec, nn.Module]:
    transformers = _transformers()
    full_config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    config = getattr(full_config, "vision_config", full_config)
    if reader_version > 1 and hasattr(config, "mask_ratio"):
        config.mask_ratio = 0.0  # Masking is for its pretraining, yet stays on in eval mode.
    network, loading = transformers.AutoModel.from_pretrained(
        source,
        config=config,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=False,
        use_kernels=False,
    )
    if missing := [key for key in loading["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"its weights lack {min(missing)}")
    normalisation = _normalisation(source, getattr(config, "num_channels", 3), reader_version)
    native_size = getattr(network.config, "image_size", None)
    described = {
        key: value
        for key, value in network.config.to_dict().items()
        if not key.startswith("_") and key not in ("id2label", "label2id")
    }
    spec = PretrainedSpec(
        name=source,
        library="transformers",
        config=json.dumps(described),
        input_size=input_size
        or min(_LARGEST_DEFAULT_INPUT, native_size if isinstance(native_size, int) else 224),
        mean=normalisation.mean,
        std=normalisation.std,
        bgr=normalisation.bgr,
        first_token=bool(loading["missing_keys"]),
    )
    return spec, network


def is_cached(name: str, files: Iterable[str] = ("config.json",)) -> bool:
    """Say whether the hub's cache holds those files of a model."""
    with suppress(SettingsError, ValueError):
        hub = import_extra("huggingface_hub", "pretrained")
        return all(isinstance(hub.try_to_load_from_cache(_source(name), f), str) for f in files)
    return False


def hub_answers(name: str) -> bool:
    """Say whether a model can be downloaded now. A download itself would retry for minutes."""
    hub = import_extra("huggingface_hub", "pretrained")
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=_HUB_SECONDS)
    except Exception:  # The hub's errors and its HTTP client's share no base class.
        return False
    return True
