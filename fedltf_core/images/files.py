"""Find image files among whatever else a folder holds."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedltf_core.errors import DataError, readable_paths
from fedltf_core.images.formats import (
    SUPPORTED_NAMES,
    format_by_signature,
    format_by_suffix,
    supported_suffixes,
    unsupported_format,
)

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


def images_under(
    root: Path, *, without: Path | None = None, reader_version: int = 2
) -> Iterator[str]:
    """Yield the POSIX path from `root` of everything that is meant as an image.

    That includes damaged files and unsupported formats. The folder `without` is not entered.
    A run finds its files by the `reader_version` that it began with.
    """

    def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:  # A link to a parent would never end.
            return
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_clutter(entry.name)]
        for entry in entries:
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            elif _meant_as_image(entry.path, reader_version):
                yield prefix + entry.name

    return walk(str(root), "", frozenset([os.path.realpath(without)] if without else []))


def is_clutter(name: str) -> bool:
    """Say whether a name is hidden, or one that an operating system leaves in folders."""
    return name.startswith(".") or name.casefold() in _CLUTTER


def _meant_as_image(file: str, reader_version: int) -> bool:
    name = os.path.basename(file).lower()
    if reader_version > 1 and name.startswith("dicomdir"):
        return False  # The index of a disc, which is a DICOM file itself.
    if format_by_suffix(file, reader_version):
        return True
    if any(each in name for each in supported_suffixes(reader_version)):
        return False  # A backup or a cut download, such as a.jpg_original or a.png.part.
    # Scanners and downloads leave files without a telling name.
    return format_by_signature(file, reader_version) is not None
