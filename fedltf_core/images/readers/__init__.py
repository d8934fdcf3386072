"""One module for each family of images. Each gives an upright Pillow image of 8 bits."""

from typing import Protocol

from PIL import Image

from fedltf_core.images.formats import FilePath
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers import pillow


class Reader(Protocol):
    """A module that reads files. For a bad one it raises ValueError or OSError, saying why."""

    def read(self, file: FilePath, preprocessing: Preprocessing) -> Image.Image: ...

    def read_stats(self, file: FilePath) -> ImageStats: ...


READERS: dict[str, Reader] = {"pillow": pillow}
