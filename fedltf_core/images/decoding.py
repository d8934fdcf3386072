"""Turn an image, however it was saved, into the pixels that a network takes."""

import os
import struct
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from fedltf_core.errors import DataError
from fedltf_core.images.files import FORMATS, is_dicom, unsupported_format
from fedltf_core.images.preprocessing import ImageStats, Preprocessing

FilePath = str | os.PathLike[str]
ImageSource = FilePath | Image.Image | NDArray[Any]

MAX_PIXELS = 170_000_000  # Just under Pillow's own refusal.
_SMALLEST_DRAFT = 640  # Below this, rounding the sides would visibly shift the image.
_FULL_16_BIT = 65535
_PHOTOMETRIC = 262
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error)

# MAX_PIXELS is the limit here, and Pillow starts to warn at half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(DataError):
    """`problem` says why, without the file's name."""

    def __init__(self, file: FilePath, problem: str) -> None:
        super().__init__(file, problem)
        self.problem = problem

    def __str__(self) -> str:
        return (
            f"{self.args[0]} cannot be read as an image ({self.problem}). "
            f"Save it again as one of {', '.join(FORMATS)}, or leave it out."
        )


def decode(source: ImageSource, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    """Return an upright square of shape (channels, side, side)."""
    if not isinstance(source, str | os.PathLike):
        is_image = isinstance(source, Image.Image)
        image = source if is_image else _from_array(np.asarray(source), preprocessing.white_level)
        assert isinstance(image, Image.Image)
        return _square(image, preprocessing)
    with _opened(source) as opened:
        # A large JPEG decodes several times faster at a fraction of its size.
        opened.draft(None, (max(_SMALLEST_DRAFT, 2 * preprocessing.image_size),) * 2)
        white = preprocessing.white_level
        if _is_deep_colour(opened) and white not in (None, _FULL_16_BIT):
            assert white is not None
            return _square(_scaled_colour(source, opened, white), preprocessing)
        return _square(opened, preprocessing)


def image_stats(file: FilePath) -> ImageStats:
    """Read a file's header. Only an image of more than 8 bits is decoded, for its peak."""
    with _opened(file) as image:
        peak = 0.0
        if _is_deep_colour(image):
            peak = int(np.asarray(image)[..., :3].max()) * 256 + 255
        elif image.mode.startswith("I"):
            peak = max(1, int(np.asarray(image).max()))
        elif image.mode == "F" and (highest := float(_finite(image).max())) > 1:
            peak = min(highest, 2**32 - 1)
        colour = image.mode not in ("1", "L", "LA", "F") and not image.mode.startswith("I")
        return ImageStats(max(image.size), colour, round(peak))


@contextmanager
def _opened(file: FilePath) -> Iterator[ImageFile.ImageFile]:
    too_large = f"it has over {MAX_PIXELS:,} pixels, which is the limit"
    try:
        # Opened by name, Pillow maps an uncompressed TIFF and scrambles it if it is turned.
        with open(file, "rb") as stream, Image.open(stream, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadableImageError(file, too_large)
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(file, too_large) from error
    except UnidentifiedImageError as error:
        known = "DICOM" if is_dicom(file) else unsupported_format(file)
        problem = f"{known} is not supported" if known else "it is empty, damaged or no image"
        raise UnreadableImageError(file, problem) from error
    except _DAMAGE as error:
        raise UnreadableImageError(file, getattr(error, "strerror", None) or str(error)) from error


def _square(image: Image.Image, preprocessing: Preprocessing) -> NDArray[np.uint8]:
    # Pillow inverts a TIFF whose 0 is white only if it has 8 bits.
    negative = image.mode.startswith("I") and getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == 0
    image = _opaque_8_bit(ImageOps.exif_transpose(image), preprocessing.white_level)
    image = ImageOps.invert(image) if negative else image
    image = image.convert("L" if preprocessing.channels == 1 else "RGB")
    side, bilinear = preprocessing.image_size, Image.Resampling.BILINEAR
    if preprocessing.fit == "crop":
        square = ImageOps.fit(image, (side, side), bilinear)
    elif preprocessing.fit == "pad":
        # ImageOps.pad fails on a strip so thin that it rounds to no pixel.
        width, height = (max(1, round(side * length / max(image.size))) for length in image.size)
        square = Image.new(image.mode, (side, side))
        corner = (side - width) // 2, (side - height) // 2
        square.paste(image.resize((width, height), bilinear), corner)
    else:
        square = image.resize((side, side), bilinear)
    return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1)


def _opaque_8_bit(image: Image.Image, white_level: int | None) -> Image.Image:
    # Pillow's own conversion would clip deep images to white instead of scaling them.
    if image.mode.startswith("I"):
        return Image.fromarray(_to_bytes(np.asarray(image), white=white_level or _FULL_16_BIT))
    if image.mode == "F":
        values = _finite(image)
        white = 1 if values.max() <= 1 else white_level or 255
        return Image.fromarray(_to_bytes(values, white=white))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _finite(image: Image.Image) -> NDArray[Any]:
    return np.asarray(np.nan_to_num(np.asarray(image), posinf=0, neginf=0))


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    deep_modes = tuple(f"{mode};16{order}" for mode in ("RGB", "RGBA") for order in "BLN")
    return bool(image.tile) and _raw_mode(image.tile[0].args) in deep_modes


def _scaled_colour(file: FilePath, high: ImageFile.ImageFile, white: int) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which leaves 4 bits of a 12-bit image.

    Read again in the other byte order, the file gives its low bytes.
    """
    with _opened(file) as low:
        mode = _raw_mode(low.tile[0].args)
        little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
        swapped = mode[:-1] + ("B" if little else "L")
        low.tile = [
            tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
            for tile in low.tile
        ]
        low_bytes = np.asarray(ImageOps.exif_transpose(low))
    pixels = np.array(ImageOps.exif_transpose(high))
    colours = pixels[..., :3].astype(np.uint16) << 8 | low_bytes[..., :3]
    pixels[..., :3] = _to_bytes(colours, white=white)
    return Image.fromarray(pixels)


def _from_array(array: NDArray[Any], white_level: int | None) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    deep = array.dtype == np.uint16
    most = 1 if array.dtype.kind in "fb" else _FULL_16_BIT if deep else 255
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if not (shaped and array.dtype.kind in "fbiu" and 0 <= array.min() <= array.max() <= most):
        raise DataError(
            f"A {array.dtype} array of shape {array.shape} is not an image. Give height x width, "
            "with or without 1, 3 or 4 channels, as uint8, uint16, or floats from 0 to 1."
        )
    return Image.fromarray(_to_bytes(array, white=white_level if deep and white_level else most))


def _to_bytes(values: NDArray[Any], *, white: float) -> NDArray[np.uint8]:
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
