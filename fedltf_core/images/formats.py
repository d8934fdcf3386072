"""The table of image formats, and how a file is matched to one.

To support another format, give it a row here that names its reader. One that Pillow cannot open
also needs a module in readers/.
"""

import os
import re
from dataclasses import dataclass

FilePath = str | os.PathLike[str]

_HEADER_BYTES = 132


@dataclass(frozen=True)
class ImageFormat:
    """One file format.

    Attributes:
        name: As messages give it. For a format that Pillow reads, it is Pillow's name, with
            any space.
        suffixes: In lower case.
        signature: A regular expression for the start of a file, if that tells the format.
        reader: A key of `readers.READERS`. A format without one is known but unsupported, so its
            files are reported instead of being passed over.
    """

    name: str
    suffixes: tuple[str, ...]
    signature: bytes | None = None
    reader: str | None = None


_JPEG = ImageFormat("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff", "pillow")
_PNG = ImageFormat("PNG", (".png",), rb"\x89PNG", "pillow")
_BMP = ImageFormat("BMP", (".bmp",), None, "pillow")  # Any text may start with its "BM".
_GIF = ImageFormat("GIF", (".gif",), rb"GIF8", "pillow")
_WEBP = ImageFormat("WEBP", (".webp",), rb".{8}WEBP", "pillow")
CAMERA_RAW = ImageFormat("Camera raw", (".dng", ".cr2", ".nef", ".arw"))
_UNSUPPORTED = (
    ImageFormat("NIfTI", (".nii",)),
    ImageFormat("JPEG XL", (".jxl",)),
    ImageFormat("SVG", (".svg",)),
    ImageFormat("Photoshop", (".psd",)),
    ImageFormat("Netpbm", (".ppm", ".pgm")),
    CAMERA_RAW,
)
# Older scanners leave out the preamble, and begin with an early element of group 2 or 8.
_BARE_DICOM = rb"(?:[\x02\x08]\0[\0-\x16]\0|\0\x08\0[\0-\x16])(?:UL|CS|UI|OB|[\x02-\x40]\0\0\0)"

FORMATS = (
    *(_JPEG, _PNG, _BMP, _GIF, _WEBP),
    ImageFormat("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", "tiff"),
    ImageFormat("HEIC", (".heic", ".heif", ".hif"), rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)", "heic"),
    ImageFormat("AVIF", (".avif",), rb".{4}ftyp(?:m[is]f1(?:.{4}){1,5})?avi[fs]", "pillow"),
    ImageFormat("JPEG 2000", (".jp2", ".j2k"), rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "pillow"),
    ImageFormat("DICOM", (".dcm", ".dicom"), rb".{128}DICM|" + _BARE_DICOM, "dicom"),
    *_UNSUPPORTED,
)
# The table of reader version 1, by which its runs must find the same files again.
FORMATS_1 = (
    *(_JPEG, _PNG, _BMP, _GIF),
    ImageFormat("TIFF", (".tif", ".tiff"), rb"II\*\0|MM\0\*", "pillow"),
    _WEBP,
    ImageFormat("DICOM", (".dcm", ".dicom"), rb".{128}DICM"),
    ImageFormat("HEIC", (".heic", ".heif")),
    ImageFormat("AVIF", (".avif",)),
    ImageFormat("JPEG 2000", (".jp2",)),
    *_UNSUPPORTED,
)

_TABLES = {1: FORMATS_1, 2: FORMATS}
_BY_SUFFIX = {
    version: {suffix: each for each in table for suffix in each.suffixes}
    for version, table in _TABLES.items()
}


def supported_suffixes(reader_version: int = 2) -> set[str]:
    return {suffix for suffix, each in _BY_SUFFIX[reader_version].items() if each.reader}


SUPPORTED_NAMES = tuple(each.name for each in FORMATS if each.reader)
SUPPORTED_SUFFIXES = supported_suffixes()


def format_by_suffix(file: FilePath, reader_version: int = 2) -> ImageFormat | None:
    name = os.fspath(file).lower().replace(".nii.gz", ".nii")
    return _BY_SUFFIX[reader_version].get(os.path.splitext(name)[1])


def format_by_signature(file: FilePath, reader_version: int = 2) -> ImageFormat | None:
    """Match a file's first bytes. The later row wins: a DICOM file may begin as a TIFF."""
    header = _header(file)
    for each in reversed(_TABLES[reader_version]):
        if each.signature and re.match(each.signature, header, re.DOTALL):
            return each
    return None


def unsupported_format(file: FilePath, reader_version: int = 2) -> str | None:
    """Name a file's format, if it is one that is known and cannot be read."""
    known = format_by_suffix(file, reader_version) or format_by_signature(file, reader_version)
    return known.name if known and not known.reader else None


def _header(file: FilePath) -> bytes:
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        return b""
    try:
        with open(file, "rb") as stream:
            return stream.read(_HEADER_BYTES)
    except OSError:
        return b""
