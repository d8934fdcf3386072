"""One module for each family of images. Each gives an upright Pillow image of 8 bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedltf_core.errors import DataError
from fedltf_core.images.formats import FilePath
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.images.readers import dicom, heic, pillow, tiff
from fedltf_core.images.readers.deep import DeepImage
from fedltf_core.images.readers.opened import FULL_16_BIT, OpenImage, to_uint8

# It takes a file, and the side that the image will be shrunk to, or None if it is only inspected.
# For a bad file it raises an error that says why.
Reader = Callable[[FilePath, int | None], AbstractContextManager[OpenImage]]
READERS: dict[str, Reader] = {
    "pillow": pillow.open_image,
    "tiff": tiff.open_image,
    "dicom": dicom.open_image,
    "heic": heic.open_image,
}


def from_array(array: NDArray[Any], preprocessing: Preprocessing) -> Image.Image:
    """Convert an array of shape (height, width), with channels first, last or not at all.

    Floats run from 0 to 1 and uint16 to `white_level`; other integers must lie from 0 to 255.
    Where a window or a float range applies to such values, they are read as a file's would be.
    """
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    deep, white_level = array.dtype == np.uint16, preprocessing.white_level
    largest = 1 if array.dtype.kind in "fb" else FULL_16_BIT if deep else 255
    shaped = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))
    ranged = preprocessing.float_range and (array.dtype.kind == "f" or array.dtype == np.int16)
    windowed = preprocessing.window and array.ndim == 2 and (deep or array.dtype == np.int16)
    if shaped and (ranged or windowed):
        return DeepImage.with_channels(array).render(preprocessing)
    if not (shaped and array.dtype.kind in "fbiu" and 0 <= array.min() <= array.max() <= largest):
        raise DataError(
            f"A {array.dtype} array of shape {array.shape} is not an image. Give height x width, "
            "with or without 1, 3 or 4 channels, as uint8, uint16, or floats from 0 to 1."
        )
    return Image.fromarray(to_uint8(array, white=white_level if deep and white_level else largest))
