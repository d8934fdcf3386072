"""The model file: weights, with all that is needed to use them in its metadata."""

import json
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths
from fedltf_core.files import read_tensors, write_tensors
from fedltf_core.models import ModelSpec, Network, blank_network

MODEL_FILE = "model.safetensors"


def save_model(path: Path, network: Network, spec: ModelSpec) -> None:
    preprocessing = {"channels": spec.channels, "image_size": spec.image_size}
    metadata = {
        "architecture": spec.architecture,
        "classes": json.dumps(spec.classes),
        "preprocessing": json.dumps(preprocessing),
    }
    write_tensors(path, network.state_dict(), metadata)


@readable_paths()
def read_model(path: Path) -> tuple[Network, ModelSpec]:
    """Read a model file, or the model of a run folder."""
    if path.is_dir():
        if not (path / MODEL_FILE).exists():
            raise DataError(
                f"{path} holds no {MODEL_FILE}. Give the folder of a completed run, or a model "
                "file; an unfinished run keeps its finished phases' models in checkpoints/."
            )
        path /= MODEL_FILE
    if not path.exists():
        raise DataError(f"{path} does not exist. Give a run folder or its {MODEL_FILE}.")
    tensors, metadata = read_tensors(path)
    try:
        spec = ModelSpec(
            architecture=metadata["architecture"],
            classes=tuple(json.loads(metadata["classes"])),
            **json.loads(metadata["preprocessing"]),
        )
        network = blank_network(spec)
        network.load_state_dict(tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{path} is not a model that this FedLTF can build ({error!r:.200}). "
            f"Give a run's {MODEL_FILE}, or upgrade FedLTF if a later one wrote it."
        ) from error
    return network.eval(), spec
