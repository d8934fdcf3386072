"""NumPy archives of images and labels, as MedMNIST and Keras have them."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray
from PIL import Image

from fedltf_core.errors import DataError
from fedltf_core.names import format_names
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import Hints, NoTableError, Table, as_cell, require_within_limits

# The key of an array of images, and that of its labels.
_KEYS = {r"(?:(\w+)_)?images": "{}_labels", r"x(?:_(\w+))?": "y_{}"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, OSError, ValueError, EOFError, RuntimeError, TokenError)


def recognises(source: Source) -> bool:
    with suppress(*_DAMAGE), zipfile.ZipFile(source.file) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())
    return source.file.suffix.lower() == ".npz"


def read(source: Source, hints: Hints) -> Table:
    file = source.file
    cells: list[list[str]] = []
    with _opened(file) as arrays:
        splits = _splits(file, arrays.files)
        for split, (images, labels) in splits.items():
            count = _count_images(file, arrays, images)
            require_within_limits(file, rows=len(cells) + count)
            if (given := arrays[labels]).shape[:1] != (count,):
                raise DataError(
                    f"{file} has {count:,} images in {images}, but {labels} has the shape "
                    f"{given.shape}. Save one label for each image."
                )
            cells += [[f"{images}/{n}", as_cell(_label(y)), split] for n, y in enumerate(given)]

    def files() -> Iterator[bytes]:
        with _opened(file) as arrays:
            for images, _ in splits.values():
                for pixels in arrays[images]:
                    plain = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
                    Image.fromarray(plain).save(content := io.BytesIO(), "PNG", compress_level=1)
                    yield content.getvalue()

    return Table(["path", "label", "split"], list(enumerate(cells, 1)), images={"path": files})


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
            assert arrays.zip is not None
            largest = max((each.file_size for each in arrays.zip.infolist()), default=0)
            if largest > psutil.virtual_memory().available:
                raise DataError(
                    f"{file} has an array that is larger than the free memory. Save its images as "
                    "files, in a folder for each class."
                )
            yield arrays
    except _DAMAGE as error:
        raise DataError(
            f"{file} cannot be read as a NumPy archive ({error}). Save it again with "
            "numpy.savez, as arrays of numbers."
        ) from error


def _splits(file: Path, keys: list[str]) -> dict[str, tuple[str, str]]:
    """Return the keys of the images and of the labels, by split."""
    spelt = {key.lower(): key for key in keys}
    splits = {
        match[1] or "": (spelt[key], spelt[labels])
        for key in spelt
        for pattern, template in _KEYS.items()
        if (match := re.fullmatch(pattern, key))
        and (labels := template.format(match[1] or "").strip("_")) in spelt
    }
    if not splits:
        raise NoTableError(
            f"{file} has the arrays {format_names(keys)}. Name them train_images and train_labels, "
            "and likewise for val and test."
        )
    return splits


def _count_images(file: Path, arrays: Any, key: str) -> int:
    """Check the array's shape and type, from its header."""
    with arrays.zip.open(f"{key}.npy") as stream:
        formats = np.lib.format
        is_first = formats.read_magic(stream) == (1, 0)
        read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, kind = read_header(stream)
    is_grey = len(shape) == 3 or shape[3:] == (1,)
    is_colour = shape[3:] in ((3,), (4,))
    if not ((is_grey and kind == np.uint16) or ((is_grey or is_colour) and kind == np.uint8)):
        raise DataError(
            f"{file} has {key} as {kind} of shape {shape}. Save them as uint8 of shape (images, "
            "height, width) or (images, height, width, 3). Volumes are not read."
        )
    return int(shape[0])


def _label(value: NDArray[Any]) -> object:
    """A row of zeros and ones marks its classes by position."""
    values = np.ravel(value)
    if values.dtype.kind == "S":
        values = np.char.decode(values)
    is_one_hot = len(values) > 1 and set(values.tolist()) <= {0, 1}
    return (np.flatnonzero(values) if is_one_hot else values).tolist()
