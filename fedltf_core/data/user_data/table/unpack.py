"""Write out the images that lie inside a table, so that they are read like any others."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from fedltf_core.errors import DataError
from fedltf_core.events import Event, emit
from fedltf_core.storage.files import private_folder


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
            if not folder.is_dir():
                partial.mkdir(exist_ok=True)
                for row, content in enumerate(images()):
                    (partial / str(row)).write_bytes(content)
                    if row % 256 == 0:
                        emit(Event("tick", "Unpacking", row / count))
                partial.rename(folder)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise DataError(
            f"The images of {table} cannot be unpacked into {cache} ({error.strerror}). Make room "
            "there, or set FEDLTF_CACHE to another folder."
        ) from error
    return [f"{folder}/{row}" for row in range(count)]
