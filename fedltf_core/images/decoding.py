"""Turn an image, however it was saved, into the pixels that a network takes.

A module in readers/ opens it. The steps here are the same for every format.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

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
from fedltf_core.images.readers import READERS, Reader, from_array, pillow
from fedltf_core.images.readers.opened import DAMAGED, NeedsPackageError, OpenImage

ImageSource = FilePath | Image.Image | NDArray[Any]
T = TypeVar("T")
_PIXELS_AT_ONCE = 1 << 20


class MemoryBudget:
    """Lets work begin in the order of arrival, as it fits. What exceeds the budget runs alone."""

    def __init__(self, total_bytes: int) -> None:
        self._total = self._free = total_bytes
        self._queue, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def reserved(self, wanted_bytes: int) -> Iterator[None]:
        share = min(wanted_bytes, self._total)
        # The thread that waits holds up the queue, or small images could starve a large one.
        with self._queue, self._freed:
            self._freed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._freed:
                self._free += share
                self._freed.notify()


_IN_FLIGHT = MemoryBudget(1_000_000_000)  # Shared by all threads.


class UnreadableImageError(DataError):
    """An image cannot be decoded. `problem` says why, without the file's name."""

    def __init__(self, file: FilePath, problem: str, needs_package: bool = False) -> None:
        super().__init__(file, problem, needs_package)
        self.problem = problem

    def __str__(self) -> str:
        file, _, needs_package = self.args
        if needs_package:
            return f"{file} cannot be read: {self.problem}"
        return (
            f"{file} cannot be read as an image ({self.problem}). "
            f"Save it again as one of {', '.join(SUPPORTED_NAMES)}, or leave it out."
        )


@dataclass(frozen=True)
class Description:
    """A file's statistics, its number of frames, and a DICOM's PatientID."""

    stats: ImageStats
    frames: int
    patient: str


def decode(source: ImageSource, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return an upright square of shape (channels, side, side)."""
    if isinstance(source, str | os.PathLike):
        return _read(
            source,
            lambda image: _square(image.render(preprocessing), preprocessing),
            side=preprocessing.image_size,
        )
    if not isinstance(source, Image.Image):
        return _square(from_array(np.asarray(source), preprocessing), preprocessing)
    try:
        return _square(pillow.upright_8_bit(source, preprocessing), preprocessing)
    except ValueError as error:
        raise UnreadableImageError("A PIL image", str(error)) from error


def preview(file: FilePath, preprocessing: Preprocessing, side: int) -> Image.Image:
    """Return an upright RGB image in its own shape, at most `side` pixels long, for a person."""

    def reduced(image: OpenImage) -> Image.Image:
        whole = _opaque(image.render(preprocessing), "RGB")
        scale = min(1, side / max(whole.size))
        return whole.resize(
            (max(1, round(scale * whole.width)), max(1, round(scale * whole.height)))
        )

    # A reader that can decode at a smaller size keeps twice the side that it is told.
    return _read(file, reduced, side=side // 2)


def describe(file: FilePath) -> Description:
    """Read a file's header. Only a deep image is decoded, for the range of its values."""
    return _read(file, lambda image: Description(image.stats(), image.frames(), image.patient))


def _reader_for(file: FilePath) -> Reader:
    """Choose by content, since a suffix may be wrong."""
    known = format_by_signature(file)
    return READERS[known.reader if known and known.reader else "pillow"]


def _read(file: FilePath, use: Callable[[OpenImage], T], *, side: int | None = None) -> T:
    """Use a file once there is memory for it. Any fault becomes an UnreadableImageError."""
    try:
        with _reader_for(file)(file, side) as image, _IN_FLIGHT.reserved(image.memory):
            try:
                return use(image)
            finally:
                image.release()  # Before the next thread takes its place.
    except UnidentifiedImageError as error:
        raise UnreadableImageError(file, _why_unidentified(file)) from error
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error).strip()
        raise UnreadableImageError(file, problem, isinstance(error, NeedsPackageError)) from error
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # On a damaged file, codecs raise errors of every kind.
        raise UnreadableImageError(file, f"it is damaged: {str(error).strip()}") from error


def _why_unidentified(file: FilePath) -> str:
    known = format_by_signature(file)
    if known and known.reader:
        return f"it is damaged, or a kind of {known.name} that is not supported"
    name = known.name if known else unsupported_format(file)
    return f"{name} is not supported" if name else DAMAGED


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    """Put an image on white. A band at a time, that takes no copies of the whole."""
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    opaque, rows = Image.new(mode, image.size), max(1, _PIXELS_AT_ONCE // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(image.height, top + rows))).convert("RGBA")
        on_white = Image.alpha_composite(Image.new("RGBA", band.size, "white"), band)
        opaque.paste(on_white.convert(mode), (0, top))
    return opaque


def _square(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Give an 8-bit image the channels and the size that are asked for."""
    image = _opaque(image, "L" if preprocessing.channels == 1 else "RGB")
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
