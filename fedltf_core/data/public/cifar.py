"""CIFAR's Python batches. They are pickles, so only plain data and arrays are let through."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedltf_core.data.dataset import Dataset, Split

_ALLOWED = {
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a data file")
        return super().find_class(module, name)


def unpickle_arrays(content: bytes) -> Any:
    return _ArraysOnly(io.BytesIO(content), encoding="latin1").load()


def read_cifar10(files: Mapping[str, bytes]) -> Dataset:
    return Dataset(
        tuple(unpickle_arrays(files["batches.meta"])["label_names"]),
        _split([files[f"data_batch_{number}"] for number in range(1, 6)], "labels"),
        _split([files["test_batch"]], "labels"),
    )


def read_cifar100(files: Mapping[str, bytes]) -> Dataset:
    return Dataset(
        tuple(unpickle_arrays(files["meta"])["fine_label_names"]),
        _split([files["train"]], "fine_labels"),
        _split([files["test"]], "fine_labels"),
    )


def _split(contents: Sequence[bytes], label_key: str) -> Split:
    batches = [unpickle_arrays(content) for content in contents]
    return Split(
        np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32),
        np.concatenate([batch[label_key] for batch in batches]).astype(np.int64),
    )
