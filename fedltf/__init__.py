"""Federated learning of one image classifier from sites whose labels are often wrong.

The names in `__all__` are the whole public Python interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedltf_core import __version__
from fedltf_core.errors import DataError, FedLTFError, RunError, SettingsError

if TYPE_CHECKING:
    from fedltf.api import RunResult, resume, run, train
    from fedltf.classifier import Classifier, load_model

__all__ = [
    "Classifier",
    "DataError",
    "FedLTFError",
    "RunError",
    "RunResult",
    "SettingsError",
    "__version__",
    "load_model",
    "resume",
    "run",
    "train",
]

_LAZY_MODULES = {
    "run": "api",
    "train": "api",
    "resume": "api",
    "RunResult": "api",
    "load_model": "classifier",
    "Classifier": "classifier",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `fedltf --help` does not wait for PyTorch.
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'fedltf' has no attribute {name!r}")
    return getattr(import_module(f"fedltf.{_LAZY_MODULES[name]}"), name)
