"""DICOM, shown as a viewer would show it. It needs the extra `dicom`.

pydicom's errors and warnings quote header values, so none of their text is passed on.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from fedltf_core.images.formats import FilePath
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.images.readers.bit_depth import to_uint8
from fedltf_core.images.readers.dicom_grey import grey_levels
from fedltf_core.images.readers.opened import NeedsPackageError, OpenImage, require_extra_for

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.uid import UID

_GREY, _PALETTE = ("MONOCHROME1", "MONOCHROME2"), "PALETTE COLOR"
_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")  # pydicom gives these as RGB.
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_BYTES_PER_PIXEL = 32
_DAMAGED = "it is a damaged DICOM file"

warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


class _RefusedError(ValueError):
    """Its message is ours, and holds nothing of the patient."""


@contextmanager
def open_image(file: FilePath, side: int | None) -> Iterator[OpenImage]:
    require_extra_for("DICOM", "dicom", "pydicom")
    with _in_our_words():
        dataset = _read_header(file)
        size = int(dataset.Columns), int(dataset.Rows)
        grey = dataset.PhotometricInterpretation in _GREY
        frames = max(1, int(dataset.get("NumberOfFrames") or 1))
        patient = str(dataset.get("PatientID") or "").strip()
    # The pixels of all frames are read, though only the first is decoded.
    per_pixel = _BYTES_PER_PIXEL + os.path.getsize(file) / max(1, size[0] * size[1])
    yield OpenImage(
        size,
        per_pixel,
        lambda preprocessing: _render(dataset, preprocessing),
        lambda: ImageStats(max(size), not grey, 0, takes_window=grey),
        lambda: frames,
        patient,
    )


@contextmanager
def _in_our_words() -> Iterator[None]:
    try:
        yield
    except (_RefusedError, NeedsPackageError, MemoryError):
        raise
    except Exception:
        raise ValueError(_DAMAGED) from None


def _read_header(file: FilePath) -> "Dataset":
    from pydicom import dcmread, uid
    from pydicom.pixels.decoders.base import get_decoder

    dataset = dcmread(os.fspath(file), defer_size=1 << 16, force=True)
    if not any(name in dataset for name in _PIXEL_ELEMENTS):
        kind = uid.UID(dataset.get("SOPClassUID") or "").name
        cut_short = "Rows" in dataset or "Image" in kind or not kind
        raise _RefusedError(_DAMAGED if cut_short else "it is a DICOM file that holds no image")
    if dataset.PhotometricInterpretation not in (*_GREY, _PALETTE, *_COLOUR):
        raise _RefusedError("its DICOM colour space is not grey, palette, RGB or full YBR")
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    syntax = dataset.file_meta.TransferSyntaxUID
    try:
        plug_ins = get_decoder(syntax).available_plugins
    except NotImplementedError:
        name = "a private one" if syntax.is_private else syntax.name
        raise _RefusedError(f"its DICOM compression, {name}, is not supported") from None
    deep_jpeg = syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8
    if syntax.is_compressed and not set(plug_ins) - {"pillow" if deep_jpeg else ""}:
        raise NeedsPackageError(_needs_plug_in(syntax))
    return dataset


def _needs_plug_in(syntax: "UID") -> str:
    from pydicom import uid

    if syntax in uid.JPEGLSTransferSyntaxes:
        packages = "pyjpegls"
    elif syntax in uid.JPEG2000TransferSyntaxes:
        packages = "pylibjpeg pylibjpeg-openjpeg"
    else:
        packages = "pylibjpeg pylibjpeg-libjpeg"
    return f"its DICOM compression, {syntax.name}, needs a plug-in; run: pip install {packages}"


@_in_our_words()
def _render(dataset: "Dataset", preprocessing: Preprocessing) -> Image.Image:
    from pydicom.pixels.processing import apply_color_lut
    from pydicom.pixels.utils import pixel_array

    try:
        stored = pixel_array(dataset, index=0)
    except RuntimeError:  # Pillow, the plug-in that is always there, fails on some sound files.
        syntax = dataset.file_meta.TransferSyntaxUID
        if "JPEG" not in syntax.name:
            raise
        raise _RefusedError(f"it is damaged, or {_needs_plug_in(syntax)}") from None
    kind = dataset.PhotometricInterpretation
    if stored.ndim != (3 if kind in _COLOUR else 2):
        raise _RefusedError(_DAMAGED)
    if kind in _GREY:
        return Image.fromarray(grey_levels(stored, dataset, preprocessing.window))
    if kind == _PALETTE:
        palette = apply_color_lut(np.arange(2 ** min(16, dataset.BitsStored)), dataset)[:, :3]
        # Some scanners put 8-bit colours in 16-bit entries.
        return Image.fromarray(
            to_uint8(palette, white=65535 if palette.max() > 255 else 255)[stored]
        )
    return Image.fromarray(to_uint8(stored, white=2**dataset.BitsStored - 1))
