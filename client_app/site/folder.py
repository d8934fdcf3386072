"""A site's memory. Flower may start a new process for every message, so it is all on disk."""

import hashlib
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fedltf_core.errors import DataError
from fedltf_core.probe.site import Estimate
from fedltf_core.storage.files import append_to_log, frozen_file, read_tensors, write_tensors
from fedltf_core.storage.migrations import migrated_estimate
from fedltf_core.wire.weights import Weights, digest

Tensors = dict[str, Tensor]

_UNSAFE = re.compile(r'[\x00-\x1f%/\\:*?"<>|]|^\.|\.$')
_LONGEST_NAME = 200
_ESTIMATE_VERSION = 2


class SiteStore:
    """A site's files for one run.

    Holds `cache/`, which can always be rebuilt, and `state/`, which cannot.
    """

    def __init__(self, root: Path, frozen: Path | None = None) -> None:
        """`frozen` is a folder for the frozen models that other sites share."""
        self.root, self._frozen = root, frozen or root / "cache"
        self.manifest = root / "state" / "manifest.json"
        self.private_mark = root / "state" / "private"  # The working files are a private run's.
        # Not among the working files: a run that is stopped while it closes needs these again.
        self.alone = root / "alone.safetensors"
        self._estimate = root / "opinion.safetensors"
        self.applied_reviews = root / "applied-reviews.csv"

    def cached(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the tensors kept under a key that names all they derive from."""
        file = self._cache_file(key)
        if (tensors := _read(file)) is None:
            write_tensors(file, compute())
            tensors, _ = read_tensors(file)
        return tensors

    def has_cached(self, key: str) -> bool:
        return self._cache_file(key).exists()

    def keep_frozen(self, named_digest: str, weights: Weights) -> None:
        """Cache a frozen model under its digest, after checking that."""
        if digest(weights) != named_digest:
            raise ValueError("a frozen model does not match the digest that names it")
        if self.frozen(named_digest) is None:
            write_tensors(frozen_file(self._frozen, named_digest), _as_tensors(weights))

    def frozen(self, named_digest: str) -> Weights | None:
        """Return a cached frozen model, or None if it is missing or damaged."""
        return _as_weights(_read(frozen_file(self._frozen, named_digest)))

    def state(self, phase: str, round_number: int) -> Weights | None:
        """Return the state that a round left, if it is still there."""
        return _as_weights(_read(self._state_file(phase, round_number)))

    def keep_state(
        self, phase: str, round_number: int, state: Weights, *, fallbacks: Sequence[int]
    ) -> None:
        """Save a round's state. `fallbacks` stay too: this round, or they, may be undone."""
        kept = [self._state_file(phase, n) for n in (round_number, *fallbacks)]
        write_tensors(kept[0], _as_tensors(state))
        for file in kept[0].parent.iterdir():
            if file not in kept:
                file.unlink()

    def estimate(self) -> Estimate | None:
        """Return what the probe made of the site's images; None if that is missing or damaged."""
        try:
            tensors = migrated_estimate(*read_tensors(self._estimate, newest=_ESTIMATE_VERSION))
        except DataError:
            return None
        return Estimate(**tensors) if tensors else None

    def keep_estimate(self, estimate: Estimate) -> None:
        write_tensors(self._estimate, vars(estimate), {"format_version": str(_ESTIMATE_VERSION)})

    def log_error(self, text: str) -> None:
        append_to_log(self.root / "errors.log", text)

    def forget_images(self) -> None:
        """Drop the list of images, and all that was computed in its order."""
        computed = (self.root / "cache").glob("*-outputs.safetensors")
        for file in (*computed, self._cache_file("data"), self.manifest, self._estimate):
            file.unlink(missing_ok=True)

    def clear_working_files(self) -> None:
        for name in ("cache", "state"):
            shutil.rmtree(self.root / name, ignore_errors=True)

    def _cache_file(self, key: str) -> Path:
        return self.root / "cache" / f"{key}.safetensors"

    def _state_file(self, phase: str, round_number: int) -> Path:
        return self.root / "state" / phase / f"{round_number}.safetensors"


def folder_name(site: str) -> str:
    """Escape what a folder's name cannot hold, since a table may call a site `../x` or `A/B`."""
    escaped = _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", site)
    if len(escaped.encode()) <= _LONGEST_NAME:
        return escaped
    return f"{escaped[: _LONGEST_NAME // 5]}-{hashlib.sha256(site.encode()).hexdigest()[:12]}"


def _read(file: Path) -> Tensors | None:
    try:
        return read_tensors(file)[0]
    except DataError:
        return None


def _as_tensors(weights: Weights) -> Tensors:
    return {dtype: torch.from_numpy(array) for dtype, array in weights.items()}


def _as_weights(tensors: Mapping[str, Tensor] | None) -> Weights | None:
    return None if tensors is None else {dtype: flat.numpy() for dtype, flat in tensors.items()}
