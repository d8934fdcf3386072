"""Versioned files, each written under a temporary name and then renamed."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from fedltf_core.errors import DataError, LaterFormatError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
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
