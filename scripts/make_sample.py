"""Write the bundled sample: the first images of each class of Fashion-MNIST's two splits.

Usage: python scripts/make_sample.py FASHION_MNIST_FOLDER
"""

import argparse
import base64
import hashlib
import lzma
import struct
from pathlib import Path

import numpy as np

from fedltf_core.data.dataset import Images, Split
from fedltf_core.data.public.sample import SAMPLE_FILE
from fedltf_core.data.sources import load_dataset
from fedltf_core.settings.schema import DataSettings
from fedltf_core.storage.files import write_json

CREDIT = (
    "Part of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017). Copyright 2017 Zalando SE, under "
    "the MIT licence; its text is in sample-licence.md."
)


def entry(array: Images) -> dict[str, str]:
    idx = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    return {
        "sha256": hashlib.sha256(idx).hexdigest(),
        "xz_base64": base64.b64encode(lzma.compress(idx, preset=9)).decode(),
    }


def entries(prefix: str, split: Split, per_class: int) -> dict[str, dict[str, str]]:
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
    write_json(SAMPLE_FILE, {"credit": CREDIT, "files": files})


if __name__ == "__main__":
    main()
