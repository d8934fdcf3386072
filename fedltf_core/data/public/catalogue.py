"""The public data sets: their files, checksums and addresses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedltf_core.data.dataset import Dataset
from fedltf_core.data.public import classes
from fedltf_core.data.public.cifar import read_cifar10, read_cifar100
from fedltf_core.data.public.idx import read_idx_dataset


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
        read=partial(read_idx_dataset, classes.MNIST),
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
        read=partial(read_idx_dataset, classes.FASHION_MNIST),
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
