"""The raster formats that Pillow opens."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from fedltf_core.images.formats import FORMATS, FilePath
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers.deep import DeepImage
from fedltf_core.images.readers.opened import TOO_LARGE, OpenImage

_FORMAT_NAMES = [each.name.replace(" ", "") for each in FORMATS if each.reader == "pillow"]
_SMALLEST_DRAFT = 640  # Below this, rounding the sides would visibly shift the image.
# The image and one copy. Some codecs also hold planes or a frame of their own.
_BYTES_PER_PIXEL = {"JPEG2000": 28, "WEBP": 16, "AVIF": 16}
_USUAL_BYTES_PER_PIXEL, _BYTES_PER_DEEP_PIXEL = 8, 32
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# glibc keeps freed blocks of up to 32 MB for the thread that used them, so with Pillow's 16 MB each
# thread would hold on to its largest image.
cast(Any, Image).core.set_block_size(64 << 20)
# MAX_PIXELS is the limit here, and Pillow starts to warn at half of it.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# It also warns of each fault in the EXIF data, without naming the file.
warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


@contextmanager
def open_image(file: FilePath, side: int | None) -> Iterator[OpenImage]:
    try:
        # Opened by name, Pillow maps an uncompressed TIFF and scrambles it if it is turned.
        with (
            open(file, "rb") as stream,
            Image.open(stream, formats=[*_FORMAT_NAMES, "TIFF"]) as image,
        ):
            draft(image, side)
            load = _deep_loader(file, stream, image)
            yield _deep(image, load) if load else _plain(image)
    except Image.DecompressionBombError as error:
        raise ValueError(TOO_LARGE) from error


def draft(image: Image.Image, side: int | None) -> None:
    """Have a large JPEG decoded at a fraction of its size, which is several times faster."""
    if side:
        image.draft(None, (max(_SMALLEST_DRAFT, 2 * side),) * 2)


def upright_8_bit(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    """Turn an image as its EXIF data says, and scale a deep one."""
    image.load()
    orientation = _orientation(image)
    if image.mode[0] in "IF":  # Pillow's own conversion would clip these instead of scaling them.
        negative = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
        image = DeepImage(np.asarray(image), negative=negative).render(preprocessing)
    elif image.mode in ("LAB", "La"):  # These cannot be converted to every other mode.
        image = image.convert("RGB" if image.mode == "LAB" else "LA")
    return turned(image, orientation)


def turned(image: Image.Image, orientation: object) -> Image.Image:
    """Apply an EXIF orientation, which some programs write as text or as a list."""
    if isinstance(orientation, tuple | bytes) and orientation:
        orientation = orientation[0]
    if isinstance(orientation, str):
        orientation = int(orientation) if orientation.strip().isdecimal() else None
    turn = next((turn for number, turn in _TURNS.items() if number == orientation), None)
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> object:
    """Read the one tag. ImageOps.exif_transpose writes all again, and fails on a mistyped one."""
    with suppress(Exception):  # Viewers show an image with broken EXIF data as it is stored.
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _plain(image: ImageFile.ImageFile) -> OpenImage:
    colour = image.mode not in ("1", "L", "LA", "La")
    return OpenImage(
        image.size,
        _BYTES_PER_PIXEL.get(image.format or "", _USUAL_BYTES_PER_PIXEL),
        lambda preprocessing: upright_8_bit(image, preprocessing),
        lambda: ImageStats(max(image.size), colour, 0),
        lambda: _frames(image),
        release=image.close,
    )


def _deep(image: ImageFile.ImageFile, load: Callable[[], NDArray[Any]]) -> OpenImage:
    def render(preprocessing: Preprocessing) -> Image.Image:
        return turned(DeepImage.with_channels(load()).render(preprocessing), _orientation(image))

    return OpenImage(
        image.size,
        _BYTES_PER_DEEP_PIXEL,
        render,
        lambda: DeepImage.with_channels(load()).stats(),
        lambda: _frames(image),
        release=image.close,
    )


def _frames(image: ImageFile.ImageFile) -> int:
    if image.format != "MPO":  # A phone's JPEG, whose other pictures are previews and depth maps.
        with suppress(Exception):  # Damage after the first frame does no harm.
            return int(getattr(image, "n_frames", 1))
    return 1


def _deep_loader(
    file: FilePath, stream: IO[bytes], image: ImageFile.ImageFile
) -> Callable[[], NDArray[Any]] | None:
    """Pillow keeps over 8 bits only in plain grey PNG, so another library decodes the rest."""
    if image.format == "PNG" and image.mode.startswith("I"):
        return lambda: np.asarray(image)
    deep_png = image.format == "PNG" and ";16" in str(image.tile[0].args)
    jpeg_2000 = image.format == "JPEG2000" and image.mode != "CMYK"
    if not (deep_png or (jpeg_2000 and _is_deep_jpeg_2000(stream))):
        return None
    import imagecodecs

    codec = imagecodecs.png_decode if deep_png else imagecodecs.jpeg2k_decode
    return lambda: np.asarray(codec(Path(file).read_bytes()))


def _is_deep_jpeg_2000(stream: IO[bytes]) -> bool:
    """Read the first channel's depth from the codestream's size marker. Pillow does not tell it."""
    stream.seek(0)
    sizes = stream.read(1 << 20).partition(b"\xff\x4f\xff\x51")[2]
    return sizes[38:39] > b"\x07"  # The bits less one, plus 128 if the values are signed.
