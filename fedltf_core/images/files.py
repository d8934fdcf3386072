"""Find image files among whatever else a folder holds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths
from fedltf_core.images.formats import (
    SUPPORTED_NAMES,
    SUPPORTED_SUFFIXES,
    format_by_signature,
    format_by_suffix,
    unsupported_format,
)

MAX_DEPTH = 64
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
