"""The first version of the decoder, for the runs and the models that were trained with it.

It must keep giving the same pixels, even for the files that it misreads.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps

from fedltf_core.images.formats import FORMATS_1, FilePath, format_by_signature
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers.bit_depth import FULL_16_BIT, to_uint8
from fedltf_core.images.readers.opened import MAX_PIXELS, TOO_LARGE, OpenImage
from fedltf_core.images.readers.pillow import draft

_FORMAT_NAMES = tuple(each.name for each in FORMATS_1 if each.reader)
_BITS_TAG, _PHOTOMETRIC_TAG, _PLANAR_TAG = 258, 262, 284
_BYTES_PER_PIXEL, _BYTES_PER_DEEP_PIXEL = 12, 32


def knows(file: FilePath) -> bool:
    """Say whether a file is in none of the formats that came later."""
    known = format_by_signature(file)
    # A DICOM file that begins as a TIFF was read as that TIFF.
    return not known or known.name in _FORMAT_NAMES or _begins_as_tiff(file)


def _begins_as_tiff(file: FilePath) -> bool:
    with suppress(OSError, ValueError), _opened(file):
        return True
    return False


@contextmanager
def open_image(file: FilePath, side: int | None) -> Iterator[OpenImage]:
    with _opened(file) as image:
        draft(image, side)
        deep = _is_deep_colour(image) or image.mode[0] in "IF"

        def render(preprocessing: Preprocessing) -> Image.Image:
            if kind := _misread_kind(image):
                warnings.warn(
                    f"This model began in a release of FedLTF that misreads {kind}, and it gets "
                    "such files as it did in training. Train again to have them read correctly.",
                    stacklevel=1,
                )
            white = preprocessing.white_level
            if _is_deep_colour(image) and white is not None and white != FULL_16_BIT:
                return _scaled_colour(file, image, white)
            return upright_8_bit(image, white)

        per_pixel = _BYTES_PER_DEEP_PIXEL if deep else _BYTES_PER_PIXEL
        yield OpenImage(image.size, per_pixel, render, lambda: _stats(image), release=image.close)


def _misread_kind(image: ImageFile.ImageFile) -> str | None:
    raw_mode, tags = (
        _raw_mode(image.tile[0].args) if image.tile else "",
        getattr(image, "tag_v2", {}),
    )
    if raw_mode == "LA;16B":
        return "deep grey with alpha"
    if tags.get(_PLANAR_TAG) == 2 and np.max(tags.get(_BITS_TAG, 1)) > 8:
        return "deep planar TIFF"
    if image.mode in ("I", "F") and "B" in raw_mode and image.info.get("compression") != "raw":
        return "compressed big-endian TIFF"
    return "many TIFF files of floats" if image.mode == "F" else None


def _stats(image: ImageFile.ImageFile) -> ImageStats:
    peak = 0.0
    if _is_deep_colour(image):
        peak = int(np.asarray(image)[..., :3].max()) * 256 + 255
    elif image.mode.startswith("I"):
        peak = max(1, int(np.asarray(image).max()))
    elif image.mode == "F" and (highest := float(_finite(image).max())) > 1:
        peak = min(highest, 2**32 - 1)
    colour = image.mode not in ("1", "L", "LA", "F") and not image.mode.startswith("I")
    return ImageStats(max(image.size), colour, round(peak))


def upright_8_bit(image: Image.Image, white_level: int | None) -> Image.Image:
    """Turn an image as its EXIF data says, and scale a deep one so that `white_level` is 255."""
    upright = ImageOps.exif_transpose(image)
    # Pillow's own conversion would clip deep images to white instead of scaling them.
    if image.mode.startswith("I"):
        scaled = Image.fromarray(to_uint8(np.asarray(upright), white=white_level or FULL_16_BIT))
        # Pillow inverts a TIFF whose 0 is white only if it has 8 bits.
        negative = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == 0
        return ImageOps.invert(scaled) if negative else scaled
    if image.mode == "F":
        values = _finite(upright)
        white = 1 if values.max() <= 1 else white_level or 255
        return Image.fromarray(to_uint8(values, white=white))
    return upright


@contextmanager
def _opened(file: FilePath) -> Iterator[ImageFile.ImageFile]:
    try:
        # Opened by name, Pillow maps an uncompressed TIFF and scrambles it if it is turned.
        with open(file, "rb") as stream, Image.open(stream, formats=_FORMAT_NAMES) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(TOO_LARGE)
            yield image
    except Image.DecompressionBombError as error:
        raise ValueError(TOO_LARGE) from error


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
    pixels[..., :3] = to_uint8(colours, white=white)
    return Image.fromarray(pixels)
