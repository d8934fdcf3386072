"""Decoded images, kept between runs and read through a memory map.

An index remembers each file's hash for as long as its size and times stay the same. Pixels are
stored under that hash and only ever appended, so runs can share the cache while it grows.
They are checked against their own hash when they are read.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from math import prod
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from filelock import FileLock

from fedltf_core.arrays import Pixels
from fedltf_core.data.dataset import Images, Rows
from fedltf_core.errors import ChangedDataError, DataError
from fedltf_core.events import Event, emit, report_progress
from fedltf_core.images.decoding import UnreadableImageError, decode, describe
from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.storage.files import private_folder

_VERSION = "v2"  # Raise it when a file gives other pixels than before.
_CHUNK, _CHUNK_BYTES = 256, 1 << 27
_MAX_THREADS = 8
# `form` names a preprocessing, and `look` is a hash of the decoded pixels.
_TABLES = """
CREATE TABLE IF NOT EXISTS headers (file BLOB PRIMARY KEY, stamp TEXT, info TEXT);
CREATE TABLE IF NOT EXISTS pixels (form TEXT, digest TEXT, slot INTEGER, look TEXT,
    PRIMARY KEY (form, digest));
CREATE INDEX IF NOT EXISTS slots ON pixels (form, slot);
"""

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class FileInfo:
    """What is known of a file without decoding it.

    Attributes:
        digest: A hash of its bytes.
        group: A DICOM's PatientID, and otherwise empty. It must never leave the site.
        frames: How many frames or pages it has. Only the first is read.
    """

    digest: str
    stats: ImageStats
    group: str = ""
    frames: int = 1


@dataclass(frozen=True, slots=True)
class CachedImage:
    """One decoded image in the cache.

    `slot` is its row in the pixel file. Images with equal pixels have one `pixel_hash`.
    """

    slot: int
    pixel_hash: str


class ImageCache:
    """Where a method returns text for a file, that is why the file cannot be read."""

    def __init__(self, folder: Path) -> None:
        self.root, self.folder = folder, folder / "images" / _VERSION

    def inspect(self, files: Sequence[str]) -> dict[str, FileInfo | str]:
        """Hash each file and read its header, unless it is as it was last time."""
        found: dict[str, FileInfo | str] = {}
        stamps = {}
        with self._index() as index:
            for file in files:
                try:
                    stamp = _stamp(file)
                except (OSError, ValueError) as error:
                    found[file] = getattr(error, "strerror", None) or str(error)
                    continue
                query = "SELECT info FROM headers WHERE file = ? AND stamp = ?"
                if row := index.execute(query, (os.fsencode(file), stamp)).fetchone():
                    found[file] = _from_json(row[0])
                else:
                    stamps[file] = stamp
        for chunk in _in_parallel(_inspect, list(stamps), "Reading"):
            found |= chunk
            with self._index() as index:
                index.executemany(
                    "INSERT OR REPLACE INTO headers VALUES (?, ?, ?)",
                    [
                        (os.fsencode(file), stamps[file], json.dumps(astuple(info)))
                        for file, info in chunk.items()
                        if isinstance(info, FileInfo)
                    ],
                )
        return found

    def store(
        self, files: Mapping[str, str], preprocessing: Preprocessing
    ) -> dict[str, CachedImage | str]:
        """Decode what is not here yet. `files` and the result are keyed by digest."""
        found: dict[str, CachedImage | str] = {**self.lookup(list(files), preprocessing)}
        missing = [digest for digest in files if digest not in found]
        self._require_room(len(missing), preprocessing)

        def decoded(digest: str) -> Images | str:
            try:
                return decode(files[digest], preprocessing)
            except UnreadableImageError as error:
                return error.problem

        size = max(1, min(_CHUNK, _CHUNK_BYTES // prod(preprocessing.shape)))
        for chunk in _in_parallel(decoded, missing, "Decoding", size):
            found |= {digest: why for digest, why in chunk.items() if isinstance(why, str)}
            found |= self.append(
                {d: p for d, p in chunk.items() if not isinstance(p, str)}, preprocessing
            )
        return found

    def lookup(
        self, digests: Sequence[str], preprocessing: Preprocessing
    ) -> dict[str, CachedImage]:
        """Return those of the digests whose pixels are here."""
        query = (
            "SELECT digest, slot, look FROM json_each(?) CROSS JOIN pixels "
            "WHERE form = ? AND digest = value"
        )
        with self._index() as index:
            self._next_slot(index, preprocessing)
            rows = index.execute(query, (json.dumps(list(digests)), _name(preprocessing)))
            return {digest: CachedImage(slot, look) for digest, slot, look in rows}

    def has_room_for(self, digests: Sequence[str], preprocessing: Preprocessing) -> bool:
        """Tell whether the disk can take those of the images that are not here yet."""
        missing = len(set(digests)) - len(self.lookup(digests, preprocessing))
        return missing * prod(preprocessing.shape) <= shutil.disk_usage(self.folder).free

    def pixels(self, files: Sequence[tuple[str, str]], preprocessing: Preprocessing) -> Pixels:
        """Return images by their digests and files. They are read from disk as they are asked for.

        Any that the cache has lost are decoded again.
        """
        found = self.lookup([digest for digest, _ in files], preprocessing)
        if lost := {digest: file for digest, file in files if digest not in found}:
            for chunk in _in_parallel(_digest_if_there, list(lost.values()), "Reading"):
                for file, digest in chunk.items():
                    if lost.get(digest) != file:
                        raise _changed(file)
            for digest, stored in self.store(lost, preprocessing).items():
                if isinstance(stored, str):
                    raise UnreadableImageError(lost[digest], stored)
                found[digest] = stored
        return _CheckedPixels(self, files, [found[digest] for digest, _ in files], preprocessing)

    def append(
        self, images: Mapping[str, Images], preprocessing: Preprocessing
    ) -> dict[str, CachedImage]:
        added = {}
        with self._index() as index, self.pixel_file(preprocessing).open("ab") as file:
            first = self._next_slot(index, preprocessing)
            file.truncate(
                first * prod(preprocessing.shape)
            )  # Drops what a killed run left half written.
            for slot, (digest, image) in enumerate(images.items(), start=first):
                file.write(image.tobytes())
                added[digest] = CachedImage(slot, _pixel_hash(image))
            file.flush()
            os.fsync(file.fileno())
            index.executemany(
                "INSERT OR REPLACE INTO pixels VALUES (?, ?, ?, ?)",
                [
                    (_name(preprocessing), digest, *astuple(stored))
                    for digest, stored in added.items()
                ],
            )
        return added

    def _next_slot(self, index: sqlite3.Connection, preprocessing: Preprocessing) -> int:
        """Return the first free slot, forgetting any that the pixel file has lost."""
        file, name = self.pixel_file(preprocessing), _name(preprocessing)
        whole = file.stat().st_size // prod(preprocessing.shape) if file.exists() else 0
        index.execute("DELETE FROM pixels WHERE form = ? AND slot >= ?", (name, whole))
        (last,) = index.execute("SELECT max(slot) FROM pixels WHERE form = ?", (name,)).fetchone()
        return 0 if last is None else int(last) + 1

    def _require_room(self, images: int, preprocessing: Preprocessing) -> None:
        needed, free = images * prod(preprocessing.shape), shutil.disk_usage(self.folder).free
        if needed > free:
            raise DataError(
                f"Decoding {images:,} images at {preprocessing.image_size} px needs "
                f"{needed / 1e9:.2f} GB in {self.folder}, which has {free / 1e9:.2f} GB free. "
                "Lower data.image_size, free some space, or point FEDLTF_CACHE at a larger disk."
            )

    def pixel_file(self, preprocessing: Preprocessing) -> Path:
        return self.folder / f"{_name(preprocessing)}.uint8"

    @contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        """Lock the cache, and commit at the end."""
        try:
            private_folder(self.folder)
            with FileLock(self.folder / "lock"), closing(self._connect()) as index, index:
                yield index
        except (OSError, sqlite3.Error) as error:
            raise DataError(
                f"The image cache in {self.folder} cannot be used ({error}). Free some space, "
                "delete that folder, or point FEDLTF_CACHE at another."
            ) from error

    def _connect(self) -> sqlite3.Connection:
        file = self.folder / "index.sqlite"
        index = sqlite3.connect(file)
        try:
            index.executescript(_TABLES)
        except sqlite3.OperationalError:  # A full or read-only disk, and no damage.
            raise
        except sqlite3.DatabaseError:
            index.close()
            file.unlink()
            index = sqlite3.connect(file)
            index.executescript(_TABLES)
        return index


class _CheckedPixels:
    """Checks each image when it is first read, and decodes again one that has been damaged."""

    def __init__(
        self,
        cache: ImageCache,
        files: Sequence[tuple[str, str]],
        stored: list[CachedImage],
        preprocessing: Preprocessing,
    ) -> None:
        self._cache, self._files, self._stored, self._form = cache, files, stored, preprocessing
        self._slots = np.array([each.slot for each in stored], np.int64)
        self._is_checked = np.zeros(len(stored), np.bool_)
        self._map = self._mapped()

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._stored), *self._form.shape

    def __getitem__(self, rows: Rows, /) -> Images:
        images = np.asarray(self._map[self._slots[rows]])
        for at in np.flatnonzero(~self._is_checked[rows]):
            if _pixel_hash(images[at]) != self._stored[rows[at]].pixel_hash:
                images[at] = self._repaired(rows[at])
        self._is_checked[rows] = True
        return images

    def _repaired(self, row: int) -> Images:
        digest, file = self._files[row]
        if _digest_if_there(file) != digest:
            raise _changed(file)
        image = decode(file, self._form)
        self._stored[row] = self._cache.append({digest: image}, self._form)[digest]
        self._slots[row] = self._stored[row].slot
        self._map = self._mapped()
        return image

    def _mapped(self) -> Images:
        shape = (int(self._slots.max(initial=-1)) + 1, *self._form.shape)
        if not shape[0]:
            return np.zeros(shape, np.uint8)
        return np.memmap(self._cache.pixel_file(self._form), np.uint8, "r", shape=shape)


def _changed(file: str) -> ChangedDataError:
    return ChangedDataError(f"{file} has changed since the run began. Put it back.")


def _pixel_hash(image: Images) -> str:
    return hashlib.sha256(image.tobytes()).hexdigest()[:24]


def _name(preprocessing: Preprocessing) -> str:
    """Name the pixels of one preprocessing."""
    channels, side, _ = preprocessing.shape
    parts = [f"{channels}x{side}-{preprocessing.fit}-{preprocessing.white_level or 0}"]
    parts.append(preprocessing.interpolation)
    for name, pair in (("window", preprocessing.window), ("range", preprocessing.float_range)):
        if pair:
            parts.append(f"{name}_{float(pair[0])}_{float(pair[1])}")
    return "-".join(parts)


def _from_json(text: str) -> FileInfo:
    digest, (side, colour, peak, ends, takes_window), group, frames = json.loads(text)
    stats = ImageStats(side, colour, peak, ends and (ends[0], ends[1]), takes_window)
    return FileInfo(digest, stats, group, frames)


def _stamp(file: str) -> str:
    status = os.stat(file)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a regular file")
    # A copy can keep the time of modification, but not the time of change.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(file: str) -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:24]


def _digest_if_there(file: str) -> str:
    try:
        return _digest(file) if os.path.isfile(file) else ""
    except OSError:
        return ""


def _inspect(file: str) -> FileInfo | str:
    try:
        described = describe(file)
        return FileInfo(_digest(file), described.stats, described.patient, described.frames)
    except UnreadableImageError as error:
        return error.problem
    except OSError as error:
        return error.strerror or str(error)


def _in_parallel(
    work: Callable[[T], R], items: Sequence[T], activity: str, size: int = _CHUNK
) -> Iterator[dict[T, R]]:
    """Yield results a chunk at a time, so that few are in memory. Pillow releases the GIL."""
    with ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads())) as pool:
        for start in range(0, len(items), size):
            emit(Event("tick", f"{activity} {len(items):,} images", start / len(items)))
            report_progress("reading images", start / len(items))
            chunk = items[start : start + size]
            yield dict(zip(chunk, pool.map(work, chunk), strict=True))
