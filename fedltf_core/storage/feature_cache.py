"""A frozen backbone's features, kept between runs under each image's hash.

There is one SQLite file for each way to compute them: the weights, the preprocessing and the
arithmetic. Labels play no part, so a run with other labels finds all its features here.
"""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from fedltf_core import __version__
from fedltf_core.arrays import Pixels
from fedltf_core.errors import DataError
from fedltf_core.events import part_of_progress
from fedltf_core.hardware import Hardware
from fedltf_core.models import ModelSpec
from fedltf_core.storage.files import private_folder

_VERSION = "v2"
_OF_THE_HEAD = ("privacy", "predicts", "thresholds")
_KEPT_FILES = 16
_BATCHES_AT_ONCE = 16  # What a stopped run loses at most.
_TABLE = "CREATE TABLE IF NOT EXISTS features (digest TEXT PRIMARY KEY, vector BLOB, crc INTEGER)"


@dataclass(frozen=True)
class FeatureCache:
    """A frozen backbone's features, kept between runs.

    `root` is the cache's folder, which decoded images share.
    """

    root: Path
    spec: ModelSpec

    def features(
        self,
        images: Pixels,
        digests: Sequence[str],
        *,
        backbone: Callable[[], nn.Module],
        weights_digest: str,
        hardware: Hardware,
    ) -> Tensor:
        """Return shape (images, features) on the CPU, computing only what is not here yet.

        Args:
            digests: The hash of each image's file. There must be at least one.
            backbone: Builds the module, on the device. It is called only if it is needed.
        """
        file, backbone = self._file(weights_digest, hardware), cache(backbone)
        first_rows = {digest: row for row, digest in reversed(list(enumerate(digests)))}
        with self._opened(file) as table:
            query = "SELECT vector, crc FROM features WHERE digest = ?"
            answers = ((each, table.execute(query, (each,)).fetchone()) for each in first_rows)
            vectors: dict[str, bytes] = {
                digest: row[0] for digest, row in answers if row and _crc(digest, row[0]) == row[1]
            }
        missing = sorted(row for digest, row in first_rows.items() if digest not in vectors)
        input_size = self.spec.pretrained.input_size if self.spec.pretrained else 0
        size = hardware.batch_size(max(input_size, self.spec.image_size))
        for start in range(0, len(missing), size * _BATCHES_AT_ONCE):
            rows = missing[start : start + size * _BATCHES_AT_ONCE]
            with part_of_progress(start / len(missing), len(rows) / len(missing)):
                outputs = _in_full_batches(backbone(), images, rows, size, hardware).numpy()
            new = {digests[row]: each.tobytes() for row, each in zip(rows, outputs, strict=True)}
            with self._opened(file) as table:
                checked = ((digest, each, _crc(digest, each)) for digest, each in new.items())
                table.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", checked)
            vectors |= new
        joined = bytearray().join(vectors[digest] for digest in digests)
        # A copy is aligned as other tensors are, and alignment can change a product's rounding.
        return torch.frombuffer(joined, dtype=torch.float32).view(len(digests), -1).clone()

    def _file(self, weights_digest: str, hardware: Hardware) -> Path:
        """Name the file after all that can change a bit of the features."""
        spec = replace(self.spec, classes=(), label_free_backbone=False)
        library = version(spec.pretrained.library) if spec.pretrained else None
        versions = [__version__, torch.__version__, library]
        described = {key: value for key, value in asdict(spec).items() if key not in _OF_THE_HEAD}
        facts = [weights_digest, described, str(hardware), hardware.device_name, versions]
        name = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]
        return self.root / "features" / _VERSION / f"{name}.sqlite"

    @contextmanager
    def _opened(self, file: Path) -> Iterator[sqlite3.Connection]:
        """Lock the cache, and commit at the end. The files that were used longest ago go."""
        try:
            private_folder(file.parent)
            with FileLock(file.parent / "lock"):
                file.touch()
                others = sorted(set(file.parent.glob("*.sqlite")) - {file}, key=_last_use)
                for unused in others[: 1 - _KEPT_FILES]:
                    unused.unlink()
                with closing(_connect(file)) as table, table:
                    yield table
        except (OSError, sqlite3.Error) as error:
            raise DataError(
                f"The feature cache in {file.parent} cannot be used ({error}). Free some space, "
                "delete that folder, or point FEDLTF_CACHE at another."
            ) from error


def _in_full_batches(
    backbone: nn.Module, images: Pixels, rows: Sequence[int], size: int, hardware: Hardware
) -> Tensor:
    """Fill the last batch up with black images, since a batch's size can change the rounding.

    An image's features then do not depend on which others were missing from the cache.
    """
    outputs = []
    for start in range(0, len(rows), size):
        some = images[np.array(rows[start : start + size])]
        batch = np.pad(some, [(0, size - len(some)), (0, 0), (0, 0), (0, 0)])
        outputs.append(hardware.outputs(backbone, batch)[: len(some)])
    return torch.cat(outputs)


def _crc(digest: str, vector: object) -> int:
    """A damaged row may hold a value of any type."""
    return zlib.crc32(digest.encode() + vector) if isinstance(vector, bytes) else -1


def _last_use(file: Path) -> int:
    return file.stat().st_mtime_ns


def _connect(file: Path) -> sqlite3.Connection:
    table = sqlite3.connect(file)
    try:
        table.execute(_TABLE)
    except sqlite3.OperationalError:  # A full or read-only disk, and no damage.
        table.close()
        raise
    except sqlite3.DatabaseError:
        table.close()
        file.unlink()
        return _connect(file)
    return table
