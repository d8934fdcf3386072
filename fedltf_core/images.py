"""Turn an image, however it was saved, into the pixels that a network takes."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedltf_core.errors import DataError, readable_paths

ImageSource = str | os.PathLike[str] | Image.Image | NDArray[Any]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")


@readable_paths()
def image_files(paths: Iterable[Path]) -> list[Path]:
    """List each file as it is, and each folder's images at any depth, in sorted order."""
    files = []
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist. Give image files, or folders of them.")
        found = sorted(_images_under(path)) if path.is_dir() else [path]
        if not found:
            raise DataError(
                f"{path} holds no {', '.join(_FORMATS)} image. Give a folder that does."
            )
        files += found
    return files


def _raise(error: OSError) -> None:
    raise error


def _images_under(root: Path) -> Iterator[Path]:
    visited = set()
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        visited.add(os.path.realpath(folder))
        subfolders[:] = [
            name
            for name in sorted(subfolders)
            if not _is_clutter(name) and os.path.realpath(Path(folder, name)) not in visited
        ]
        for name in names:
            if not _is_clutter(name) and Path(name).suffix.lower() in IMAGE_SUFFIXES:
                yield Path(folder, name)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def decode(source: ImageSource, *, channels: int, image_size: int) -> NDArray[np.uint8]:
    """Return an upright image stretched to a square, shape (channels, side, side)."""
    if isinstance(source, str | os.PathLike):
        try:
            with Image.open(source, formats=_FORMATS) as opened:
                return decode(opened, channels=channels, image_size=image_size)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise DataError(
                f"{source} cannot be read as an image ({error}). "
                f"Save it again as one of {', '.join(_FORMATS)}, or leave it out."
            ) from error
    image = source if isinstance(source, Image.Image) else _from_array(np.asarray(source))
    image = _opaque_8_bit(ImageOps.exif_transpose(image)).convert("L" if channels == 1 else "RGB")
    square = image.resize((image_size, image_size), Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1)


def _opaque_8_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversion would clip deep images to white instead of scaling them.
    if image.mode.startswith("I"):
        return Image.fromarray(_to_bytes(np.asarray(image), white=65535))
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        return Image.fromarray(_to_bytes(values, white=1 if values.max() <= 1 else 255))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    white = 1 if array.dtype.kind in "fb" else 65535 if array.dtype == np.uint16 else 255
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    if not (shaped and array.dtype.kind in "fbiu" and 0 <= array.min() <= array.max() <= white):
        raise DataError(
            f"A {array.dtype} array of shape {array.shape} is not an image. Give height x width, "
            "with or without 1, 3 or 4 channels, as uint8, uint16, or floats from 0 to 1."
        )
    return Image.fromarray(_to_bytes(array, white=white))


def _to_bytes(values: NDArray[Any], *, white: float) -> NDArray[np.uint8]:
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
