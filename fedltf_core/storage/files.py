"""Private, versioned files, each written under a temporary name and then renamed."""

import gzip
import json
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedltf_core.errors import DataError, LaterFormatError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"
PRIVATE, AS_USUAL = 0o600, 0o666  # The modes of files, before the user's umask.
# In a run's folder: a frozen backbone, which the checkpoints and the simulated sites all use.
FROZEN_FOLDER = Path("checkpoints", "frozen")
_LONGEST_LOG_BYTES = 2**24


def private_folder(path: Path) -> Path:
    """Make a folder that is ours alone, or close one that is there, to other accounts."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (mode := path.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:  # As /tmp has.
        with suppress(PermissionError):  # It is another's, or the disk has no modes.
            path.chmod(0o700)
    return path


def append_to_log(path: Path, line: str) -> None:
    """Add a line to a private log. A long log is first put aside, compressed, under its date."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > _LONGEST_LOG_BYTES:
        with atomic_write(
            path.with_name(f"{path.name}.{datetime.now():%Y%m%d-%H%M%S%f}.gz")
        ) as new:
            new.write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    path.touch(PRIVATE)
    with path.open("a", encoding="utf-8", errors="replace") as log:
        log.write(line + "\n")


@contextmanager
def atomic_write(path: Path, mode: int = PRIVATE) -> Iterator[Path]:
    """Yield an empty file that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        temporary.touch(mode)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())  # Else a power cut could leave the new name on no content.
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write an object, with the format version as its first key."""
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


class JsonFile(BaseModel):
    """A JSON file of ours. File names in it need not be valid text."""

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return None if the file is missing or damaged."""
        try:
            return cls.model_validate(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError):
            return None


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Write a safetensors file, with the format version in its metadata."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with atomic_write(path) as temporary:
        temporary.write_bytes(
            save(plain, {"format_version": str(FORMAT_VERSION), **(metadata or {})})
        )


def frozen_file(folder: Path, digest: str) -> Path:
    return folder / f"{digest}.safetensors"


def read_tensors(
    path: Path, *, newest: int = FORMAT_VERSION
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors, memory-mapped, and its metadata. Versions above `newest` fail."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise DataError(
            f"{path} is damaged or is not a safetensors file ({error}). "
            "Copy it again from the run that wrote it."
        ) from error
    version = metadata.get("format_version", "")
    if not version.isdecimal():
        raise DataError(f"{path} was not written by FedLTF. Give a run's model.safetensors.")
    if int(version) > newest:
        raise LaterFormatError(
            f"{path} has format version {version}, and this FedLTF reads up to "
            f"{newest}. Upgrade FedLTF."
        )
    return tensors, metadata
