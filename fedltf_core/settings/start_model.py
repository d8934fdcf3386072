"""The overrides that `model.from` implies: a saved model fixes its network and its pixels.

Only the file's header is read, so that a mistake is refused before PyTorch is loaded.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fedltf_core.errors import SettingsError
from fedltf_core.settings.blocks import Tree, assign
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.parse import Overrides

MODEL_FILE = "model.safetensors"
KEY = "model.from"
_DESCRIBE_A_BACKBONE = ("model.name", "model.input_size", "model.interpolation")
_SHAPE = ("channels", "image_size")
_DECODING = ("fit", "white_level", "window", "float_range")


def with_its_architecture(overrides: Overrides) -> Overrides:
    """Choose the saved model's `model`, so that a method takes its values for that network."""
    if not (source := overrides.values.get(KEY)):
        return overrides
    architecture, _ = _header(Path(source))
    named = [key for key in _DESCRIBE_A_BACKBONE if key in overrides.texts]
    if overrides.texts.get("model", architecture) != architecture:
        named.append("model")
    if named:
        raise SettingsError(
            f"{named[0]}={overrides.texts[named[0]]} cannot affect this run: {KEY} brings its own "
            f"network, model={architecture}. Drop one of them."
        )
    return Overrides(overrides.texts, overrides.values, {"model": architecture})


def with_its_preprocessing(tree: Tree, overrides: Overrides) -> Tree:
    """Give the saved model's values to the keys that the user left alone, and skip stage 1."""
    if not (source := overrides.values.get(KEY)):
        return tree
    architecture, saved = _header(Path(source))
    values = {f"data.{key}": saved[key] for key in (*_SHAPE, *_DECODING) if key in saved}
    values["data.interpolation"] = saved.get("interpolation", "bilinear")
    if architecture == "pretrained":  # It takes images of any shape, and needs no hub.
        values |= {"model.name": None, "model.interpolation": values["data.interpolation"]}
    else:
        for key in (f"data.{name}" for name in _SHAPE):
            if overrides.texts.get(key, str(values[key])) != str(values[key]):
                raise SettingsError(
                    f"{key}={overrides.texts[key]} does not suit {KEY}, whose {architecture} was "
                    f"built for {key}={values[key]}. Drop one of them."
                )
    if "pretrain" in tree["phases"]:  # It would move the features away from the saved head.
        values["pretrain.rounds"] = 0
    for key, value in values.items():
        if key not in overrides.texts:
            assign(tree, key, value)
    return tree


def _header(source: Path) -> tuple[str, dict[str, Any]]:
    """Return the architecture and the preprocessing of a model file, or of a run's model."""
    try:
        with safe_open(source / MODEL_FILE if source.is_dir() else source, "numpy") as file:
            metadata = file.metadata() or {}
        architecture, saved = metadata["architecture"], json.loads(metadata["preprocessing"])
        saved |= {key: int(saved[key]) for key in _SHAPE}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SettingsError(
            f"{KEY}={source} is no model that FedLTF saved ({error!r:.200}). Name a completed "
            f"run's folder or its {MODEL_FILE}. A backbone from elsewhere goes in model.name."
        ) from error
    if architecture not in choices("model"):
        raise SettingsError(f"{KEY}={source} is an unknown {architecture!r:.50}. Upgrade FedLTF.")
    return architecture, saved
