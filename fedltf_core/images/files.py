"""Find image files among whatever else a folder holds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP")
IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp",
}  # fmt: skip
UNSUPPORTED = {
    ".dcm": "DICOM", ".dicom": "DICOM", ".nii": "NIfTI", ".heic": "HEIC", ".heif": "HEIC",
    ".avif": "AVIF", ".jp2": "JPEG 2000", ".jxl": "JPEG XL", ".svg": "SVG", ".psd": "Photoshop",
    ".ppm": "Netpbm", ".pgm": "Netpbm", ".dng": "Camera raw", ".cr2": "Camera raw",
    ".nef": "Camera raw", ".arw": "Camera raw",
}  # fmt: skip

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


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
            raise DataError(
                f"{path} holds no {', '.join(FORMATS)} image.{others} Give a folder that does."
            )
        files += readable
    return files


def images_under(root: Path, *, without: Path | None = None) -> Iterator[str]:
    """Yield the POSIX path from `root` of everything that is meant as an image."""

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:  # A link to a parent would never end.
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_clutter(entry.name)]
        for entry in entries:
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif _meant_as_image(entry.path):
                yield prefix + entry.name

    return walk(str(root), "", frozenset([os.path.realpath(without)] if without else []))


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _CLUTTER


def unsupported_format(file: str | os.PathLike[str]) -> str | None:
    """Name the format of an image that we know and cannot read."""
    suffix = _suffix(file)
    if suffix in UNSUPPORTED:
        return UNSUPPORTED[suffix]
    return "DICOM" if suffix not in IMAGE_SUFFIXES and is_dicom(file) else None


def is_dicom(file: str | os.PathLike[str]) -> bool:
    return _first_bytes(file)[128:] == b"DICM"


def _meant_as_image(file: str) -> bool:
    suffix = _suffix(file)
    if suffix in IMAGE_SUFFIXES or suffix in UNSUPPORTED:
        return True
    if any(each in os.path.basename(file).lower() for each in IMAGE_SUFFIXES):
        return False  # A backup or a cut download, such as a.jpg_original or a.png.part.
    # Scanners and downloads leave files without a telling name.
    start = _first_bytes(file)
    return start.startswith(_SIGNATURES) or start[8:12] == b"WEBP" or start[128:] == b"DICM"


def _suffix(file: str | os.PathLike[str]) -> str:
    return os.path.splitext(os.fspath(file).lower().replace(".nii.gz", ".nii"))[1]


def _first_bytes(file: str | os.PathLike[str]) -> bytes:
    if not os.path.isfile(file):  # Opening a pipe would wait for ever.
        return b""
    try:
        with open(file, "rb") as stream:
            return stream.read(132)
    except OSError:
        return b""
