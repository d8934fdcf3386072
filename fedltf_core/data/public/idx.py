"""The IDX format of MNIST and Fashion-MNIST."""

import math
import struct
from collections.abc import Mapping

import numpy as np

from fedltf_core.data.dataset import Dataset, Images, Split

_UINT8_MAGIC = b"\x00\x00\x08"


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
