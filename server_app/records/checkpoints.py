"""What a run needs to go on: one file per round, the latest few kept."""

import hashlib
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, JsonValue

from fedltf_core.errors import DataError, LaterFormatError
from fedltf_core.models import ModelSpec
from fedltf_core.storage.files import FROZEN_FOLDER, frozen_file, read_tensors, write_tensors
from fedltf_core.storage.migrations import migrated_checkpoint
from fedltf_core.wire.protocol import KEPT_ROUNDS, MinimumMet, Models
from fedltf_core.wire.weights import Weights, digest
from server_app.records.summary import Summary
from server_app.rounds import Handover
from server_app.transport.site_registry import Participant

_NAME = re.compile(r"round-(\d+)\.safetensors")


Agreements = dict[Literal["held-out", "training"], dict[str, list[list[float]]]]


class Position(BaseModel):
    """Where a run stands.

    Attributes:
        number: Counts the checkpoints.
        phase: The index of the phase that is under way.
        steps: How many of that phase's exchanges are done, training or not.
        lines: How many lines of metrics.jsonl belong to them and to earlier phases.
        strategy: What the phase's strategy remembers, apart from arrays.
        handed: What it took on from the phase before.
        closed: The sites that have taken the final model, and are not asked again.
        agreements: By kind of given labels and then by phase, that phase's `ClassCounts.counts`.
        signing_keys: The sites' public keys in hexadecimal, if the run has secure sums.
        noisy_images: The private probe's count of the labelled images, if the run has one.
    """

    number: int = 0
    phase: int = 0
    steps: int = 0
    lines: int = 0
    strategy: dict[str, JsonValue] = {}
    handed: Handover = Handover()
    closed: list[str] = []
    agreements: Agreements = {}
    signing_keys: dict[str, str] = {}
    noisy_images: float = 0


class Record(BaseModel):
    """The part of a checkpoint that is JSON."""

    run_id: str
    model: ModelSpec
    sites: list[Participant]
    summary: Summary
    position: Position
    minimum_met: MinimumMet | None = None
    backbone: str | None = None  # The digest of one that is stored apart.


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on from one round.

    `arrays` holds the network, and what the phase under way keeps.

    A pretrained `backbone` that stays frozen is stored once, and the network is then only its head.
    """

    record: Record
    arrays: Models
    backbone: Weights | None = None


class Checkpoints:
    """The round-NNNNNN.safetensors files of one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._frozen = folder, folder / FROZEN_FOLDER.name
        self._stored: set[str | None] = set()

    def save(self, checkpoint: Checkpoint) -> None:
        """Write the new one before any old one goes, so that a full disk loses nothing."""
        number, record = checkpoint.record.position.number, checkpoint.record.model_dump_json()
        tensors = {
            f"{name}/{key}": torch.from_numpy(array)
            for name, arrays in checkpoint.arrays.items()
            for key, array in arrays.items()
        }
        if checkpoint.backbone and (name := checkpoint.record.backbone) not in self._stored:
            weights = {key: torch.from_numpy(x) for key, x in checkpoint.backbone.items()}
            write_tensors(frozen_file(self._frozen, str(name)), weights)
            self._stored.add(name)
        metadata = {"record": record, "checksum": _checksum(record, tensors)}
        write_tensors(self._folder / f"round-{number:06}.safetensors", tensors, metadata)
        for other, file in self._files().items():
            if not number - KEPT_ROUNDS < other <= number:
                file.unlink()

    def latest(self) -> tuple[Checkpoint | None, list[str]]:
        """Return the newest sound checkpoint, and the names of the damaged ones after it."""
        damaged: list[str] = []
        for _, file in sorted(self._files().items(), reverse=True):
            file.open("rb").close()  # One that merely cannot be opened now must not be lost.
            try:
                return _read(file, self._frozen), damaged
            except LaterFormatError:
                raise
            except (DataError, KeyError, ValueError):
                damaged.append(file.name)
        return None, damaged

    def clear(self) -> None:
        shutil.rmtree(self._frozen, ignore_errors=True)
        for file in self._files().values():
            file.unlink()

    def _files(self) -> dict[int, Path]:
        named = ((_NAME.fullmatch(file.name), file) for file in self._folder.glob("round-*"))
        return {int(match[1]): file for match, file in named if match}


def _read(file: Path, frozen: Path) -> Checkpoint:
    tensors, metadata = read_tensors(file)
    if _checksum(metadata["record"], tensors) != metadata["checksum"]:
        raise ValueError("the checksum fails")
    tensors, record = migrated_checkpoint(tensors, metadata["record"], file.parents[1])
    arrays: Models = {}
    for key, tensor in tensors.items():
        name, _, inner = key.rpartition("/")
        arrays.setdefault(name, {})[inner] = tensor.numpy().copy()
    if not (parsed := Record.model_validate_json(record)).backbone:
        return Checkpoint(parsed, arrays)
    stored, _ = read_tensors(frozen_file(frozen, parsed.backbone))
    if digest(backbone := {key: x.numpy() for key, x in stored.items()}) != parsed.backbone:
        raise ValueError("the backbone's digest fails")
    return Checkpoint(parsed, arrays, backbone)


def _checksum(record: str, tensors: Mapping[str, torch.Tensor]) -> str:
    content = hashlib.sha256(record.encode())
    for name in sorted(tensors):
        content.update(f"{name}{tensors[name].dtype}".encode())
        content.update(tensors[name].numpy().data)
    return content.hexdigest()
