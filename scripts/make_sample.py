"""Write the bundled sample: the first images of each class of Fashion-MNIST's two splits.

Usage: python scripts/make_sample.py FASHION_MNIST_FOLDER
"""

import argparse
import base64
import io
import lzma
import struct
import tarfile
from pathlib import Path

import numpy as np

from fedltf_core.data.dataset import Images, Split
from fedltf_core.data.public.sample import SAMPLE_FOLDER
from fedltf_core.data.sources import load_dataset
from fedltf_core.settings.groups import DataSettings
from fedltf_core.storage.files import write_json

CREDIT = (
    "Part of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017). Copyright 2017 Zalando SE, under "
    "the MIT licence; its text is in sample-licence.md."
)
_PART_BYTES = 750_000


def entry(array: Images) -> bytes:
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


def entries(prefix: str, split: Split, per_class: int) -> dict[str, bytes]:
    firsts = [np.flatnonzero(split.labels == label)[:per_class] for label in range(10)]
    rows = np.sort(np.concatenate(firsts))
    return {
        f"{prefix}-images-idx3-ubyte": entry(split.images[rows][:, 0]),
        f"{prefix}-labels-idx1-ubyte": entry(split.labels[rows].astype(np.uint8)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four IDX files")
    whole = load_dataset(DataSettings(type="fashion_mnist", path=parser.parse_args().folder))
    files = entries("train", whole.train, 600) | entries("t10k", whole.test, 200)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    packed = lzma.compress(archive.getvalue(), preset=9)
    for number, start in enumerate(range(0, len(packed), _PART_BYTES)):
        part = base64.b64encode(packed[start : start + _PART_BYTES]).decode()
        write_json(SAMPLE_FOLDER / f"{number}.json", {"credit": CREDIT, "base64": part})


if __name__ == "__main__":
    main()
