"""HEIC, as phones save photographs. It needs the extra `heic`."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from fedltf_core.images.formats import FilePath
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers.opened import OpenImage, require_extra_for
from fedltf_core.images.readers.pillow import upright_8_bit

_BYTES_PER_PIXEL = 16


@contextmanager
def open_image(file: FilePath, side: int | None) -> Iterator[OpenImage]:
    require_extra_for("HEIC", "heic", "pillow_heif")
    # Its Pillow plug-in is not registered, since that would change Pillow for the caller too.
    import pillow_heif

    with open(file, "rb") as stream:
        heif = pillow_heif.open_heif(stream)

    def render(preprocessing: Preprocessing) -> Image.Image:
        # libheif has turned the pixels already, so the EXIF data stays behind. It has also
        # stretched deep grey to 16 bits, so the data's white level does not apply.
        image = Image.frombytes(heif.mode, heif.size, heif.data, "raw", heif.mode, heif.stride)
        return upright_8_bit(image, Preprocessing(preprocessing.channels, preprocessing.image_size))

    stats = ImageStats(max(heif.size), heif.mode.startswith("RGB"), 0)
    yield OpenImage(heif.size, _BYTES_PER_PIXEL, render, lambda: stats, lambda: len(heif))
