"""DICOM, shown as a viewer would show it. It needs the extra `dicom`.

pydicom's errors and warnings quote header values, so none of their text is passed on.

Stored values become grey levels by the transforms of DICOM PS3.3, C.11. These are our own, since
pydicom's overlook enhanced files, wrap around in long 8-bit tables, and do not say which of their
output values is white.
"""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.special import expit

from fedltf_core.images.formats import FilePath
from fedltf_core.images.preprocessing import ImageStats, Pair, Preprocessing
from fedltf_core.images.readers.opened import (
    NeedsPackageError,
    OpenImage,
    require_extra_for,
    to_uint8,
    window_ends,
)

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.uid import UID
_GREY, _PALETTE = ("MONOCHROME1", "MONOCHROME2"), "PALETTE COLOR"
_COLOUR = ("RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")  # pydicom gives these as RGB.
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_BYTES_PER_PIXEL = 32
_DAMAGED = "it is a damaged DICOM file"
if TYPE_CHECKING:
    from pydicom import Dataset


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


def grey_levels(stored: NDArray[Any], dataset: "Dataset", window: Pair | None) -> NDArray[np.uint8]:
    """Show the first frame, of shape (height, width), through `window` or else the file's own."""
    values = _modality_values(stored, dataset)
    if window:
        levels = _between(values, window_ends(window))
    elif (own := _own_view(values, dataset)) is not None:
        levels = own
    elif values is stored and stored.dtype.kind == "u" and dataset.BitsStored < 16:
        levels = to_uint8(stored, white=2**dataset.BitsStored - 1)
    else:  # The header's range is far wider than any image's.
        levels = _between(values, _extremes(values[_inside(stored, dataset)]))
    negative = dataset.PhotometricInterpretation == "MONOCHROME1"
    # A radiograph states both, for one inversion.
    return 255 - levels if negative or dataset.get("PresentationLUTShape") == "INVERSE" else levels


def _modality_values(stored: NDArray[Any], dataset: "Dataset") -> NDArray[Any]:
    """Give the modality's units, such as Hounsfield's. Without a transform, `stored` itself."""
    if tables := dataset.get("ModalityLUTSequence"):
        return _looked_up(stored, tables[0], dataset)
    rescale = _of_first_frame(dataset, "PixelValueTransformationSequence")
    slope, intercept = _number(rescale, "RescaleSlope"), _number(rescale, "RescaleIntercept")
    if slope in (None, 0, 1) and not intercept:
        return stored
    return stored.astype(np.float64) * (slope or 1) + (intercept or 0)


def _own_view(values: NDArray[Any], dataset: "Dataset") -> NDArray[np.uint8] | None:
    """Apply the file's first VOI table or window, if it has one."""
    view = _of_first_frame(dataset, "FrameVOILUTSequence")
    if (tables := view.get("VOILUTSequence")) and tables[0].get("LUTData") is not None:
        bits = tables[0].LUTDescriptor[2]
        return to_uint8(_looked_up(values, tables[0], dataset), white=2**bits - 1)
    centre, width = _number(view, "WindowCenter"), _number(view, "WindowWidth")
    if centre is None or width is None or width <= 0:
        return None
    function = view.get("VOILUTFunction")
    if function == "SIGMOID":
        return to_uint8(expit((values - centre) * (4 / width)), white=1)
    if function == "LINEAR_EXACT" or width < 1:
        return _between(values, (centre - width / 2, centre + width / 2))
    return _between(values, window_ends((centre, width)))


def _of_first_frame(dataset: "Dataset", sequence: str) -> "Dataset":
    """Find a transform. An enhanced file keeps it with each frame, or with what they share."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (frames := dataset.get(groups)) and (items := frames[0].get(sequence)):
            found: Dataset = items[0]
            return found
    return dataset


def _number(dataset: "Dataset", keyword: str) -> float | None:
    """Return an element's first value, unless it is absent or empty."""
    if keyword not in dataset or not (element := dataset[keyword]).VM:
        return None
    number = float(element.value[0] if element.VM > 1 else element.value)
    if not np.isfinite(number):
        raise ValueError(keyword)
    return number


def _looked_up(values: NDArray[Any], table: "Dataset", dataset: "Dataset") -> NDArray[Any]:
    count, first, _ = table.LUTDescriptor
    count = count % 2**16 or 2**16  # Unsigned, even where it was read as signed.
    if first >= 2**15 and values.min() < 0:  # Signed, even where it was read as unsigned.
        first -= 2**16
    if isinstance(data := table.LUTData, bytes):
        word = "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        data = np.frombuffer(data, word if len(data) >= 2 * count else "u1")
    rows = (values.astype(np.float32).round() - first).clip(0, count - 1).astype(np.uint16)
    return np.asarray(np.take(data, rows))


def _inside(stored: NDArray[Any], dataset: "Dataset") -> NDArray[np.bool_]:
    """Mark the pixels that are no padding, such as the corners around a CT's circle."""
    inside: NDArray[np.bool_] = np.isfinite(stored)
    if (padding := _number(dataset, "PixelPaddingValue")) is not None:
        limit = _number(dataset, "PixelPaddingRangeLimit")
        low, high = sorted((padding, padding if limit is None else limit))
        inside &= (stored < low) | (stored > high)
    return inside


def _extremes(values: NDArray[Any]) -> Pair:
    low, high = (float(values.min()), float(values.max())) if values.size else (0, 0)
    return low, high if high > low else low + 1


def _between(values: NDArray[Any], ends: Pair) -> NDArray[np.uint8]:
    return to_uint8(values, black=ends[0], white=ends[1])
