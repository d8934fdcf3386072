"""The public data sets: their classes, file formats, checksums and addresses."""

import io
import math
import pickle
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedltf_core.data.dataset import Dataset, Images, Split

MNIST = tuple("0123456789")
FASHION_MNIST = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip
CIFAR100_SUPERCLASSES = (
    (4, 30, 55, 72, 95), (1, 32, 67, 73, 91), (54, 62, 70, 82, 92), (9, 10, 16, 28, 61),
    (0, 51, 53, 57, 83), (22, 39, 40, 86, 87), (5, 20, 25, 84, 94), (6, 7, 14, 18, 24),
    (3, 42, 43, 88, 97), (12, 17, 37, 68, 76), (23, 33, 49, 60, 71), (15, 19, 21, 31, 38),
    (34, 63, 64, 66, 75), (26, 45, 77, 79, 99), (2, 11, 35, 46, 98), (27, 29, 44, 78, 93),
    (36, 50, 65, 74, 80), (47, 52, 56, 59, 96), (8, 13, 48, 58, 90), (41, 69, 81, 85, 89),
)  # fmt: skip
_FASHION_MAP = {0: 6, 2: 4, 5: 7}
# From Zhan et al. (ACML 2024): true class -> the wrong label that it is given.
ASYMMETRIC_MAPS: dict[str, dict[int, int]] = {
    "mnist": {2: 7, 3: 8, 5: 6, 6: 5},
    "fashion_mnist": _FASHION_MAP,
    "sample": _FASHION_MAP,
    "cifar10": {9: 1, 2: 0, 4: 7, 3: 5, 5: 3},
    "cifar100": {
        label: group[(position + 1) % 5]
        for group in CIFAR100_SUPERCLASSES
        for position, label in enumerate(group)
    },
}
# The authors' code cycles within blocks of five indices, which are not the superclasses.
CIFAR100_BLOCK_MAP = {label: 5 * (label // 5) + (label + 1) % 5 for label in range(100)}
_UINT8_MAGIC = b"\x00\x00\x08"
_ALLOWED = {
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("_codecs", "encode"),
}


def parse_idx(content: bytes) -> Images:
    """Return the uint8 array in an IDX file, or raise ValueError."""
    if len(content) < 4 or not content.startswith(_UINT8_MAGIC):
        raise ValueError("not an IDX file of bytes")
    start = 4 + 4 * content[3]
    if len(content) < start:
        raise ValueError("the IDX header is cut short")
    shape = struct.unpack(f">{content[3]}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise ValueError(f"{len(content) - start} bytes of data do not fill the shape {shape}")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_idx_dataset(classes: tuple[str, ...], files: Mapping[str, bytes]) -> Dataset:
    def split(prefix: str) -> Split:
        images = parse_idx(files[f"{prefix}-images-idx3-ubyte"])
        labels = parse_idx(files[f"{prefix}-labels-idx1-ubyte"])
        return Split(images[:, None], labels.astype(np.int64))

    return Dataset(classes, split("train"), split("t10k"))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a data file")
        return super().find_class(module, name)


def unpickle_arrays(content: bytes) -> Any:
    """Read a pickle of CIFAR's, and let only plain data and arrays through."""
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


@dataclass(frozen=True)
class PublicData:
    """One data set.

    Attributes:
        checksums: The MD5 of each file's uncompressed content, because redistributors
            (Debian, for one) compress the same content differently.
        folder: Where torchvision, or the archive, puts the files.
        url: The folder that the downloads are in.
        archive: The one download that holds all files; without it each is a .gz of its own.
        system_folder: Where a system package installs the files.
    """

    title: str
    checksums: Mapping[str, str]
    read: Callable[[Mapping[str, bytes]], Dataset]
    folder: str
    url: str
    archive: str | None = None
    system_folder: Path | None = None

    @property
    def downloads(self) -> list[str]:
        return [self.archive] if self.archive else [f"{name}.gz" for name in self.checksums]


PUBLIC_DATA = {
    "mnist": PublicData(
        title="MNIST",
        checksums={
            "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
            "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
            "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
            "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
        },
        read=partial(read_idx_dataset, MNIST),
        folder="MNIST/raw",
        url="https://ossci-datasets.s3.amazonaws.com/mnist/",
    ),
    "fashion_mnist": PublicData(
        title="Fashion-MNIST",
        checksums={
            "train-images-idx3-ubyte": "f4a8712d7a061bf5bd6d2ca38dc4d50a",
            "train-labels-idx1-ubyte": "9018921c3c673c538a1fc5bad174d6f9",
            "t10k-images-idx3-ubyte": "8181f5470baa50b63fa0f6fddb340f0a",
            "t10k-labels-idx1-ubyte": "15d484375f8d13e6eb1aabb0c3f46965",
        },
        read=partial(read_idx_dataset, FASHION_MNIST),
        folder="FashionMNIST/raw",
        url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        system_folder=Path("/usr/share/datasets/fashion-mnist"),
    ),
    "cifar10": PublicData(
        title="CIFAR-10",
        checksums={
            "data_batch_1": "c99cafc152244af753f735de768cd75f",
            "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
            "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
            "data_batch_4": "634d18415352ddfa80567beed471001a",
            "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
            "test_batch": "40351d587109b95175f43aff81a1287e",
            "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
        },
        read=read_cifar10,
        folder="cifar-10-batches-py",
        url="https://www.cs.toronto.edu/~kriz/",
        archive="cifar-10-python.tar.gz",
    ),
    "cifar100": PublicData(
        title="CIFAR-100",
        checksums={
            "train": "16019d7e3df5f24257cddd939b257f8d",
            "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
            "meta": "7973b15100ade9c7d40fb424638fde48",
        },
        read=read_cifar100,
        folder="cifar-100-python",
        url="https://www.cs.toronto.edu/~kriz/",
        archive="cifar-100-python.tar.gz",
    ),
}
