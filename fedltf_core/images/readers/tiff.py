"""TIFF. Pillow reads the usual files of up to 8 bits, and tifffile the rest."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image

from fedltf_core.images.formats import CAMERA_RAW, FilePath, format_by_suffix
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.images.readers import pillow
from fedltf_core.images.readers.deep import DeepImage
from fedltf_core.images.readers.opened import DAMAGED, MAX_PIXELS, TOO_LARGE, OpenImage

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _CMYK = 0, 1, 2, 5  # Photometric interpretations.
_GREY_OR_RGB = _WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB
_PREMULTIPLIED, _ALPHA = 1, 2  # Kinds of extra samples.
_UNSIGNED, _MOST_CHANNELS = 1, 3
_GDAL_NO_DATA = 42113

# Else Python prints its remarks on odd tags, which name no file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@contextmanager
def open_image(file: FilePath, side: int | None) -> Iterator[OpenImage]:
    from tifffile import TiffFile

    if format_by_suffix(file) is CAMERA_RAW:  # It is a TIFF whose first page is only a preview.
        raise ValueError(f"{CAMERA_RAW.name} is not supported")
    with open(file, "rb") as stream, TiffFile(stream, _multifile=False) as tiff:
        if not tiff.pages:
            raise ValueError(DAMAGED)
        page = tiff.pages.first
        _require_a_picture(page)

        def frames() -> int:
            return 1 + sum(not each.aspage().is_reduced for each in tiff.pages[1:])

        if channels := _channel_pages(tiff):
            yield replace(_deep(page, channels), frames=lambda: frames() // len(channels))
        elif _suits_pillow(page):
            with pillow.open_image(file, side) as image:
                yield replace(image, frames=frames)
        else:
            yield replace(_deep(page), frames=frames)


def _channel_pages(tiff: "TiffFile") -> list["TiffPage"]:
    """Return the first frame's pages, if the file's description says that they are channels."""
    first = tiff.pages.first
    if first.samplesperpixel > 1 or not (tiff.is_imagej or tiff.is_ome or tiff.is_shaped):
        return []
    if "<!DOCTYPE" in first.description:
        raise ValueError("its description declares XML entities, which are never expanded")
    series = tiff.series[0]
    if "C" not in series.axes[:-2]:
        return []
    axis = series.axes.index("C")
    count, step = series.shape[axis], prod(series.shape[axis + 1 : -2])
    if count > _MOST_CHANNELS:
        raise ValueError(f"its pages are {count} channels; save up to {_MOST_CHANNELS} of them")
    pages = [series[channel * step] for channel in range(count)]
    if None in pages:
        raise ValueError("some of its channels lie in other files; save them in one")
    return [page.aspage() for page in pages if page is not None]


def _suits_pillow(page: "TiffPage") -> bool:
    if page.dtype == np.uint8 and page.bitspersample == 8 and page.photometric in _GREY_OR_RGB:
        # Pillow loses the alpha of planar grey, and cannot open a big-endian BigTIFF.
        big = page.parent.is_bigtiff and page.parent.byteorder == ">"
        return not (big or (page.axes == "SYX" and page.samplesperpixel == 2))
    shallow = np.max(page.bitspersample) <= 8 and page.sampleformat == _UNSIGNED
    return bool(shallow or (page.photometric == _CMYK and page.axes == "YXS"))


def _require_a_picture(page: "TiffPage") -> None:
    if page.imagedepth > 1:
        raise ValueError("it is a volume; save its slices as images")
    grey = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)
    # Old JPEG compression leaves the photometric interpretation to the JPEG stream.
    jpeg = getattr(page.compression, "name", "") == "OJPEG"
    if grey and not jpeg and page.samplesperpixel > 1 + (_alpha_kind(page) is not None):
        raise ValueError(
            f"its {page.samplesperpixel} channels are not marked as RGB; save it as grey or RGB"
        )


def _alpha_kind(page: "TiffPage") -> int | None:
    kind = page.extrasamples[0] if page.extrasamples else None
    return kind if kind in (_PREMULTIPLIED, _ALPHA) else None


def _deep(page: "TiffPage", channels: Sequence["TiffPage"] = ()) -> OpenImage:
    """`channels` become red, green and blue, whatever colours a viewer gives them."""
    dtype = page.dtype
    if page.photometric not in _GREY_OR_RGB and not channels:
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"TIFF of over 8 bits in the colour space {name} is not supported")
    if dtype is None or dtype.kind not in "uif" or dtype == np.uint64:
        kind = dtype or f"{page.bitspersample}-bit"
        raise ValueError(f"TIFF with {kind} values is not supported")
    # tifffile would fill the gaps with 0.
    if any(
        len(x.dataoffsets) < prod(x.chunked) or x.shape != page.shape for x in (page, *channels)
    ):
        raise ValueError(DAMAGED)
    # Tiles can be far larger than the image that they hold.
    if max(prod(page.chunks), prod(page.shape)) > 4 * MAX_PIXELS:
        raise ValueError(TOO_LARGE)

    def load() -> DeepImage:
        if channels:
            planes = [each.asarray(maxworkers=1) for each in channels]
            return DeepImage(np.dstack([*planes, np.zeros_like(planes[0])][:_MOST_CHANNELS]))
        samples = page.asarray(maxworkers=1)
        samples = np.atleast_3d(np.moveaxis(samples, 0, 2) if page.axes == "SYX" else samples)
        colours, alpha = 3 if page.photometric == _RGB else 1, _alpha_kind(page)
        return replace(
            DeepImage.with_channels(samples[..., : colours + (alpha is not None)]),
            premultiplied=alpha == _PREMULTIPLIED,
            negative=page.tags.valueof(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO,
            no_data=page.nodata if _GDAL_NO_DATA in page.tags else None,
        )

    def render(preprocessing: Preprocessing) -> Image.Image:
        orientation = page.tags.valueof(ExifTags.Base.Orientation)
        return pillow.turned(load().render(preprocessing), orientation)

    # The values as stored and as decoded, their masks, and the 8-bit image.
    per_pixel = (_MOST_CHANNELS if channels else page.samplesperpixel) * (
        2 * dtype.itemsize + 3
    ) + 8
    return OpenImage((page.imagewidth, page.imagelength), per_pixel, render, lambda: load().stats())
