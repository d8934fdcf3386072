"""One module for each family of images. Each gives an upright Pillow image of 8 bits."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from fedltf_core.images.formats import FilePath
from fedltf_core.images.readers import dicom, heic, pillow, tiff
from fedltf_core.images.readers.opened import OpenImage

# It takes a file, and the side that the image will be shrunk to, or None if it is only inspected.
# For a bad file it raises an error that says why.
Reader = Callable[[FilePath, int | None], AbstractContextManager[OpenImage]]

READERS: dict[str, Reader] = {
    "pillow": pillow.open_image,
    "tiff": tiff.open_image,
    "dicom": dicom.open_image,
    "heic": heic.open_image,
}
