"""Versioned JSON files that only their owner can read."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from fedltf_core.errors import DataError, LaterFormatError
from fedltf_core.storage.files import FORMAT_VERSION, PARTIAL_SUFFIX, PRIVATE, atomic_write

ModelT = TypeVar("ModelT", bound=BaseModel)


class BinaryModel(BaseModel):
    """A model whose bytes are base64 in JSON. Its errors never quote a value."""

    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", hide_input_in_errors=True
    )


def write_secret(path: Path, content: BaseModel) -> None:
    with atomic_write(path) as temporary:
        _write(temporary, content)


def first_written(path: Path, content: ModelT) -> ModelT:
    """Return what the file holds, after writing `content` if there is no such file."""
    while (stored := read_secret(path, type(content))) is None:
        _create(path, content)
    return stored


def read_secret(path: Path, kind: type[ModelT]) -> ModelT | None:
    """Return None only if the file is missing: a damaged record must not pass for none."""
    try:
        text = path.read_bytes()
        if json.loads(text)["format_version"] > FORMAT_VERSION:
            raise LaterFormatError(f"{path} is from a later FedLTF. Upgrade FedLTF.")
        return kind.model_validate_json(text)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        error = DataError(f"{path} is damaged. Restore it from a backup, or delete it.")
        error.without_names = "one of its files for secure sums is damaged"
        raise error from None


def remove_secret(path: Path) -> bool:
    """Delete the file for good, and say whether it was this call that did."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    _sync(path.parent)
    return True


def _create(path: Path, content: BaseModel) -> None:
    """A link fails if the name is taken, so of two processes that try at once, one wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(16).hex()}{PARTIAL_SUFFIX}")
    try:
        _write(temporary, content)
        try:
            os.link(temporary, path)
        except OSError:
            if not path.exists():  # Some network drives have no links.
                temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(path.parent)


def _write(path: Path, content: BaseModel) -> None:
    path.touch(PRIVATE)
    with path.open("w", encoding="utf-8") as file:
        json.dump({"format_version": FORMAT_VERSION, **content.model_dump(mode="json")}, file)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    """Else a power cut could bring back a key that has been used."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
