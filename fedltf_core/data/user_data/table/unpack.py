"""Write out the images that lie inside a table, so that they are read like any others."""

import hashlib
import shutil
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from fedltf_core.errors import DataError
from fedltf_core.events import Event, emit
from fedltf_core.storage.files import private_folder

_CHECKSUM = "crc32"


def unpack(
    table: Path, column: int, images: Callable[[], Iterator[bytes]], count: int, cache: Path
) -> list[str]:
    """Return a file in the cache for each of the `count` rows. A table is unpacked only once."""
    with table.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()[:24]
    folder = cache / "unpacked" / "v1" / f"{digest}-{column}"
    partial = folder.with_suffix(".partial")
    try:
        private_folder(folder.parent)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder, count):
                shutil.rmtree(folder, ignore_errors=True)
                partial.mkdir(exist_ok=True)
                for row, content in enumerate(images()):
                    (partial / str(row)).write_bytes(content)
                    if row % 256 == 0:
                        emit(Event("tick", "Unpacking", row / count))
                (partial / _CHECKSUM).write_text(_checksum(partial, count))
                partial.rename(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise DataError(
            f"The images of {table} cannot be unpacked into {cache} ({error.strerror}). Make room "
            "there, or set FEDLTF_CACHE to another folder."
        ) from error
    return [f"{folder}/{row}" for row in range(count)]


def _is_whole(folder: Path, count: int) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder, count).encode()
    except FileNotFoundError:
        return False


def _checksum(folder: Path, count: int) -> str:
    checksum = 0
    for row in range(count):
        checksum = zlib.crc32((folder / str(row)).read_bytes(), checksum)
    return str(checksum)
