"""Turn an image, however it was saved, into the pixels that a network takes.

A module in readers/ opens it. The steps here are the same for every format.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedltf_core.errors import DataError
from fedltf_core.images.formats import (
    SUPPORTED_NAMES,
    FilePath,
    format_by_signature,
    unsupported_format,
)
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers import READERS, Reader
from fedltf_core.images.readers.arrays import from_array
from fedltf_core.images.readers.pillow import upright_8_bit

ImageSource = FilePath | Image.Image | NDArray[Any]

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)


class UnreadableImageError(DataError):
    """`problem` says why, without the file's name."""

    def __init__(self, file: FilePath, problem: str) -> None:
        super().__init__(file, problem)
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.args[0]} cannot be read as an image ({self.problem}). "
            f"Save it again as one of {', '.join(SUPPORTED_NAMES)}, or leave it out."
        )


def decode(source: ImageSource, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return an upright square of shape (channels, side, side)."""
    if isinstance(source, str | os.PathLike):
        with _reader_for(source) as reader:
            return _square(reader.read(source, preprocessing), preprocessing)
    if isinstance(source, Image.Image):
        return _square(upright_8_bit(source, preprocessing.white_level), preprocessing)
    return _square(from_array(np.asarray(source), preprocessing.white_level), preprocessing)


def decode_whole(file: FilePath, preprocessing: Preprocessing) -> Image.Image:
    """Return an upright image of 8 bits in its own shape, for a person to look at."""
    with _reader_for(file) as reader:
        return reader.read(file, preprocessing)


def image_stats(file: FilePath) -> ImageStats:
    """Return a file's size, colour and depth, from its header where that is enough."""
    with _reader_for(file) as reader:
        return reader.read_stats(file)


@contextmanager
def _reader_for(file: FilePath) -> Iterator[Reader]:
    """Choose by content, since a suffix may be wrong. Errors become UnreadableImageError."""
    known = format_by_signature(file)
    try:
        yield READERS[known.reader if known and known.reader else "pillow"]
    except UnidentifiedImageError as error:
        name = known.name if known and not known.reader else unsupported_format(file)
        problem = f"{name} is not supported" if name else "it is empty, damaged or no image"
        raise UnreadableImageError(file, problem) from error
    except _DAMAGE as error:
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from error


def _square(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Put an 8-bit image on white, and give it the channels and the size that are asked for."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if preprocessing.channels == 1 else "RGB")
    side, resample = preprocessing.image_size, Image.Resampling[preprocessing.interpolation.upper()]
    if preprocessing.fit == "crop":
        square = ImageOps.fit(image, (side, side), resample)
    elif preprocessing.fit == "pad":
        # ImageOps.pad fails on a strip so thin that it rounds to no pixel.
        width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
        square = Image.new(image.mode, (side, side))
        corner = (side - width) // 2, (side - height) // 2
        square.paste(image.resize((width, height), resample), corner)
    else:
        square = image.resize((side, side), resample)
    return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1)
