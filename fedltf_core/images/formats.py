"""The table of image formats, and how files of those formats are found and recognised.

To support another format, give it a row here that names its reader. One that Pillow cannot open
also needs a module in readers/.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths

FilePath = str | os.PathLike[str]
_HEADER_BYTES = 132
MAX_DEPTH = 64
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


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


CAMERA_RAW = ImageFormat("Camera raw", (".dng", ".cr2", ".nef", ".arw"))

# Netpbm's other kinds begin as any text may.
_BINARY_NETPBM = rb"P[56]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s+\d+\s"

# Older scanners leave out the preamble, and begin with an early element of group 2 or 8.
_BARE_DICOM = rb"(?:[\x02\x08]\0[\0-\x16]\0|\0\x08\0[\0-\x16])(?:UL|CS|UI|OB|[\x02-\x40]\0\0\0)"

FORMATS = (
    ImageFormat("JPEG", (".jpg", ".jpeg", ".jpe", ".jfif"), rb"\xff\xd8\xff", "pillow"),
    ImageFormat("PNG", (".png",), rb"\x89PNG", "pillow"),
    ImageFormat("BMP", (".bmp",), None, "pillow"),  # Any text may start with its "BM".
    ImageFormat("GIF", (".gif",), rb"GIF8", "pillow"),
    ImageFormat("WEBP", (".webp",), rb".{8}WEBP", "pillow"),
    ImageFormat("PPM", (".ppm", ".pgm", ".pbm", ".pnm"), _BINARY_NETPBM, "pillow"),
    ImageFormat("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", "tiff"),
    ImageFormat("HEIC", (".heic", ".heif", ".hif"), rb".{4}ftyp(?:he[iv][cxms]|m[is]f1)", "heic"),
    ImageFormat("AVIF", (".avif",), rb".{4}ftyp(?:m[is]f1(?:.{4}){1,5})?avi[fs]", "pillow"),
    ImageFormat("JPEG 2000", (".jp2", ".j2k"), rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", "pillow"),
    ImageFormat("DICOM", (".dcm", ".dicom"), rb".{128}DICM|" + _BARE_DICOM, "dicom"),
    ImageFormat("NIfTI", (".nii",)),
    ImageFormat("JPEG XL", (".jxl",)),
    ImageFormat("SVG", (".svg",)),
    ImageFormat("Photoshop", (".psd",)),
    CAMERA_RAW,
)

_BY_SUFFIX = {suffix: each for each in FORMATS for suffix in each.suffixes}

SUPPORTED_NAMES = tuple(each.name for each in FORMATS if each.reader)

SUPPORTED_SUFFIXES = {suffix for suffix, each in _BY_SUFFIX.items() if each.reader}


def format_by_suffix(file: FilePath) -> ImageFormat | None:
    name = os.fspath(file).lower().replace(".nii.gz", ".nii")
    return _BY_SUFFIX.get(os.path.splitext(name)[1])


def format_by_signature(file: FilePath) -> ImageFormat | None:
    """Match a file's first bytes. The later row wins: a DICOM file may begin as a TIFF."""
    header = _header(file)
    for each in reversed(FORMATS):
        if each.signature and re.match(each.signature, header, re.DOTALL):
            return each
    return None


def unsupported_format(file: FilePath) -> str | None:
    """Name a file's format, if it is one that is known and cannot be read."""
    known = format_by_suffix(file) or format_by_signature(file)
    return known.name if known and not known.reader else None


def _header(file: FilePath) -> bytes:
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        return b""
    try:
        with open(file, "rb") as stream:
            return stream.read(_HEADER_BYTES)
    except OSError:
        return b""


@readable_paths()
def image_files(paths: Iterable[Path]) -> list[Path]:
    """List each file as it is, and each folder's images at any depth, in sorted order."""
    files = []
    for path in paths:
        if not path.exists():
            raise DataError(f"{path} does not exist. Give image files, or folders of them.")
        found = sorted(path / name for name in images_under(path)) if path.is_dir() else [path]
        readable = [file for file in found if file == path or not unsupported_format(file)]
        if not readable:
            others = f" {unsupported_format(found[0])} is not supported." if found else ""
            formats = ", ".join(SUPPORTED_NAMES)
            raise DataError(f"{path} holds no {formats} image.{others} Give a folder that does.")
        files += readable
    return files


def images_under(root: Path) -> Iterator[str]:
    """Yield the POSIX path from `root` of each image, and of each place that cannot be entered."""
    return (path for path, fault in files_under(root) if fault or meant_as_image(f"{root}/{path}"))


def files_under(root: Path, *, without: Path | None = None) -> Iterator[tuple[str, str]]:
    """Yield each file's POSIX path from `root`. A place that cannot be entered comes with why.

    The folder `without` is passed over.
    """

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
        real = os.path.realpath(folder)
        if real in above:  # A link to a parent would never end.
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_clutter(entry.name)]
        for entry in entries:
            path = prefix + entry.name
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                yield path, f"it cannot be opened ({error.strerror})"
                continue
            if not is_folder:
                yield path, ""
            elif path.count("/") < MAX_DEPTH:
                yield from walk(entry.path, f"{path}/", above | {real})
            else:
                yield path, f"it lies over {MAX_DEPTH} folders deep, which is the limit"

    return walk(str(root), "", frozenset([os.path.realpath(without)] if without else []))


def is_clutter(name: str) -> bool:
    """Say whether a name is hidden, or one that an operating system leaves in folders."""
    return name.startswith(".") or name.casefold() in _CLUTTER


def meant_as_image(file: str) -> bool:
    """That includes damaged files and unsupported formats."""
    name = os.path.basename(file).lower()
    if name.startswith("dicomdir"):
        return False  # The index of a disc, which is a DICOM file itself.
    if format_by_suffix(file):
        return True
    if any(each in name for each in SUPPORTED_SUFFIXES):
        return False  # A backup or a cut download, such as a.jpg_original or a.png.part.
    # Scanners and downloads leave files without a telling name.
    return format_by_signature(file) is not None
