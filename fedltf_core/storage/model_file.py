"""The model file: weights, with all that is needed to use them in its metadata."""

import base64
import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter
from torch import Tensor

from fedltf_core.errors import DataError, readable_paths
from fedltf_core.models import ModelSpec, Network, uninitialised_network
from fedltf_core.settings.start_model import MODEL_FILE as MODEL_FILE
from fedltf_core.storage.files import read_tensors, write_tensors
from fedltf_core.thresholds import Curves
from fedltf_core.unfamiliar import Axes

MODEL_VERSION = 3
SITE_LAYER_FILE = "own-layer.safetensors"

Tensors = dict[str, Tensor]

_CALIBRATION = "calibration."
_SPEC = TypeAdapter(ModelSpec)
_PREPROCESSING = (
    "channels",
    "image_size",
    "fit",
    "white_level",
    "crop",
    "interpolation",
    "window",
    "float_range",
)
_JSON_KEYS = ("classes", "pretrained", "label_free_backbone", "privacy", "predicts", "thresholds")


@dataclass(frozen=True)
class Calibration:
    """What was measured on unseen images for a run's final model. None where it was not.

    Attributes:
        even_classes: Whether the probabilities assume that all classes are equally common.
    """

    even_classes: bool | None = None
    curves: Curves | None = None
    axes: Axes | None = None

    def arrays(self) -> dict[str, NDArray[Any]]:
        arrays = {key: x.numpy() for key, x in vars(self.axes).items()} if self.axes else {}
        arrays |= {"curves": self.curves.counts} if self.curves else {}
        even = {} if self.even_classes is None else {"even_classes": np.array(self.even_classes)}
        return arrays | even

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]]) -> Self:
        """Undo `arrays`."""
        axes = {x.name: torch.tensor(arrays[x.name]) for x in fields(Axes) if "limits" in arrays}
        return cls(
            bool(arrays["even_classes"]) if "even_classes" in arrays else None,
            Curves(arrays["curves"]) if "curves" in arrays else None,
            Axes(**axes) if axes else None,
        )


def save_model(
    path: Path, network: Network, spec: ModelSpec, calibration: Calibration | None = None
) -> None:
    described = _SPEC.dump_python(spec, mode="json", exclude_defaults=True)
    preprocessing = {key: described.pop(key) for key in _PREPROCESSING if key in described}
    metadata = {
        "architecture": described.pop("architecture"),
        "preprocessing": json.dumps(preprocessing),
        **{key: json.dumps(value) for key, value in described.items()},
    }
    _write(path, network.state_dict(), calibration or Calibration(), metadata)


def save_site_layer(folder: Path, layer: Tensors, calibration: Calibration) -> None:
    """Keep the last layer that a site prefers. The backbone stays in the shared model's file."""
    _write(folder / SITE_LAYER_FILE, {f"head.{k}": x for k, x in layer.items()}, calibration, {})


def read_model(path: Path) -> tuple[Network, ModelSpec]:
    """Read a model file, or the model of a run's or a site's folder."""
    tensors, metadata = _read(path)
    spec = _spec_of(file := model_file(path), metadata)
    with _as_a_model(file):
        network = uninitialised_network(spec)
        network.load_state_dict(tensors)
    return network.eval(), spec


def read_calibration(path: Path) -> Calibration:
    """Take what `read_model` does."""
    metadata = _read(path)[1]
    with _as_a_model(model_file(path)):
        arrays = {
            key.removeprefix(_CALIBRATION): np.load(io.BytesIO(base64.b64decode(text)))
            for key, text in metadata.items()
            if key.startswith(_CALIBRATION)
        }
        even = json.loads(metadata.get("even_classes", "null"))
        return replace(Calibration.of(arrays), even_classes=even)


def read_spec(path: Path) -> ModelSpec:
    """Describe a model file, or the model of a run folder, without building it."""
    return _spec_of(model_file(path), _read(path)[1])


@readable_paths()
def model_file(path: Path) -> Path:
    """Return the file that a model file or a run folder stands for."""
    if path.is_dir():
        if (run := path.resolve().parent).name == "sites" and not (path / MODEL_FILE).exists():
            path = run.parent  # Simulated sites share the run's file.
        if not (path / MODEL_FILE).exists():
            raise DataError(
                f"{path} holds no {MODEL_FILE}. Give the folder of a completed run, or a model "
                "file; an unfinished run keeps its finished phases' models in checkpoints/."
            )
        path /= MODEL_FILE
    if not path.exists():
        raise DataError(f"{path} does not exist. Give a run folder or its {MODEL_FILE}.")
    return path


def _read(path: Path) -> tuple[Tensors, dict[str, str]]:
    tensors, metadata = read_tensors(model_file(path), newest=MODEL_VERSION)
    if os.path.isfile(own := path / SITE_LAYER_FILE):
        layer, said = read_tensors(own, newest=MODEL_VERSION)
        return tensors | layer, metadata | said
    return tensors, metadata


def _write(path: Path, state: Tensors, calibration: Calibration, metadata: dict[str, str]) -> None:
    """The calibration goes into the metadata, so that the tensors are the network's alone."""
    for name, array in replace(calibration, even_classes=None).arrays().items():
        np.save(content := io.BytesIO(), array)
        metadata[_CALIBRATION + name] = base64.b64encode(content.getvalue()).decode()
    if calibration.even_classes is not None:
        metadata["even_classes"] = json.dumps(calibration.even_classes)
    write_tensors(path, state, {"format_version": str(MODEL_VERSION), **metadata})


def _spec_of(file: Path, metadata: dict[str, str]) -> ModelSpec:
    with _as_a_model(file):
        return _SPEC.validate_python(
            {
                "architecture": metadata["architecture"],
                **{key: json.loads(metadata[key]) for key in _JSON_KEYS if key in metadata},
                **json.loads(metadata["preprocessing"]),
            }
        )


@contextmanager
def _as_a_model(file: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError, EOFError) as error:
        raise DataError(
            f"{file} is not a model that this FedLTF can build ({error!r:.200}). "
            f"Give a run's {MODEL_FILE}, or upgrade FedLTF if a later one wrote it."
        ) from error
