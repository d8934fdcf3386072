"""A site's own account of the privacy that it has spent, over all its runs.

`records` is a folder that outlasts the runs. A release is drawn once, and is on disk with its cost
before it is returned. Whoever asks for it again gets the same numbers.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import torch
from filelock import FileLock
from pydantic import BaseModel, ConfigDict, Field

from fedltf_core.errors import RefusedError
from fedltf_core.privacy.bounded_sums import Sums
from fedltf_core.privacy.releases import (
    cost_for,
    epsilon_at,
    release_costs,
    site_sigmas,
    with_noise,
)
from fedltf_core.settings.groups import PrivacySettings
from fedltf_core.settings.policy import NO_POLICY, Policy
from fedltf_core.settings.privacy import PROMISES, Unit
from fedltf_core.storage.files import read_tensors, write_json, write_tensors

_VERSION = 2  # Version 1 named no unit, and its releases were for an image.
_DIGITS = 9  # Of an ε, so that a whole run's is the very number that it asked for.


class AccountError(RefusedError):
    """The account is damaged, or forbids an order. The text names no path, and no image."""


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class AccountTerms(_Record):
    """What is fixed when a run first reaches a site.

    Attributes:
        peers: The sites of the secure sums, which share the noise; None without such sums.
        reading: A hash of the settings that decide how the site reads its images.
    """

    privacy: PrivacySettings
    peers: int | None
    reading: str


class _Release(_Record):
    cost: Annotated[float, Field(gt=0)]
    sha256: str
    unit: Unit = "image"


class _Run(_Record):
    began: str
    terms: AccountTerms
    releases: dict[str, _Release]

    @property
    def cost(self) -> float:
        return sum(each.cost for each in self.releases.values())

    @property
    def unit(self) -> Unit:
        return "group" if {each.unit for each in self.releases.values()} == {"group"} else "image"


class _Runs(_Record):
    runs: dict[str, _Run]


@dataclass(frozen=True)
class RunSpending:
    """One run's ε, were it the only one. The runs together spend less than the sum of theirs."""

    run_id: str
    began: str
    epsilon: float
    unit: Unit


def spent_epsilon(records: Path, delta: float) -> float:
    """Return the ε, at that δ, of all that the site has released. It may raise AccountError."""
    return _epsilon(sum(run.cost for run in _read(records).values()), delta)


def spent_by_run(records: Path, delta: float) -> list[RunSpending]:
    """List the private runs that have reached the site, oldest first."""
    runs = _read(records).items()
    return [RunSpending(name, run.began, _epsilon(run.cost, delta), run.unit) for name, run in runs]


def spent_unit(records: Path) -> Unit:
    """Return what the whole account is a promise for. One for a group holds for an image too."""
    return _weakest_unit(_read(records))


def epsilon_if_completed(
    records: Path, run_id: str, privacy: PrivacySettings, delta: float
) -> float:
    """Return what `spent_epsilon` would be at that δ once the run had spent all of its budget."""
    assert privacy.epsilon is not None
    costs = {name: run.cost for name, run in _read(records).items()}
    costs[run_id] = max(costs.get(run_id, 0), cost_for(privacy.epsilon, privacy.delta))
    return _epsilon(sum(costs.values()), delta)


def require_budget(records: Path, run_id: str, privacy: PrivacySettings, policy: Policy) -> None:
    """Raise AccountError if the whole run would take the site past its `max-epsilon`."""
    most, delta = policy.max_epsilon, policy.delta
    if most and (total := epsilon_if_completed(records, run_id, privacy, delta)) > most:
        raise AccountError(
            f"it would have spent epsilon {total:.4g} at delta {delta:g} in all, past its "
            f"max-epsilon of {most:g}; it has spent {spent_epsilon(records, delta):.4g}. Lower "
            "privacy.epsilon, or ask the site to raise its limit"
        )


@dataclass(frozen=True)
class RunAccount:
    """One run's part of the account. Every method refuses terms other than its first."""

    records: Path
    run_id: str
    terms: AccountTerms
    policy: Policy = NO_POLICY

    def open(self) -> None:
        """Enter the run with its terms, or check those of one that has begun."""
        with self._entry():
            return

    def release(self, task: str, exact_sums: Callable[[], tuple[Sums, Unit]]) -> Sums:
        """Return a release with its noise. `exact_sums` is called only the first time."""
        with self._entry() as run:
            made = run.releases.get(task)
        if made is None:
            exact = exact_sums()  # It can take long, so the lock is not held.
            with self._entry() as run:
                made = run.releases[task] = run.releases.get(task) or self._draw(task, *exact)
        file = self._file(task)
        if not file.is_file() or _sha256(file) != made.sha256:
            raise AccountError(
                f"its copy of the release {task} is lost or damaged, and to draw the noise again "
                "would spend twice. Restore its records folder, or start a new run"
            )
        return {name: values.numpy().copy() for name, values in read_tensors(file)[0].items()}

    def _draw(self, task: str, exact: Sums, unit: Unit) -> _Release:
        """A file that a crash leaves without its cost was never sent, and may be drawn anew."""
        privacy, file = self.terms.privacy, self._file(task)
        require_budget(self.records, self.run_id, privacy, self.policy)  # Now under the lock.
        sigmas = site_sigmas(task, privacy, self.terms.peers)
        noisy = {name: with_noise(exact[name], sigma) for name, sigma in sigmas.items()}
        write_tensors(file, {name: torch.from_numpy(values) for name, values in noisy.items()})
        _flush_names(file.parent)
        cost = sum(release_costs(task, privacy).values())
        return _Release(cost=cost, sha256=_sha256(file), unit=unit)

    def _file(self, task: str) -> Path:
        run = hashlib.sha256(self.run_id.encode(errors="backslashreplace")).hexdigest()[:24]
        return _account_file(self.records).with_name(f"{run}-{task}.safetensors")

    @contextmanager
    def _entry(self) -> Iterator[_Run]:
        """Lock the account, and save what the block changes."""
        file = _account_file(self.records)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(file.with_name("lock")):
            account = _Runs(runs=_read(self.records))
            before, now = account.model_dump(), datetime.now(UTC).isoformat(timespec="seconds")
            new = _Run(began=now, terms=self.terms, releases={})
            run = account.runs.setdefault(self.run_id, new)
            if run.terms.model_dump() != self.terms.model_dump():
                raise AccountError(
                    "this run began there with another epsilon, delta, set of sites, model or way "
                    "to read the images. Start a new run"
                )
            yield run
            if account.model_dump() != before:
                stated = {
                    "format_version": _VERSION,
                    "promise": PROMISES[_weakest_unit(account.runs)],
                }
                write_json(file, stated | account.model_dump())
                for folder in (file.parent, self.records, self.records.parent):
                    _flush_names(folder)


def _account_file(records: Path) -> Path:
    return records / "privacy" / "account.json"


def _read(records: Path) -> dict[str, _Run]:
    file = _account_file(records)
    try:
        try:
            content = json.loads(file.read_bytes())
        except FileNotFoundError:
            if not any(file.parent.glob("*.safetensors")):
                return {}
            raise
        if content.pop("format_version") > _VERSION:
            raise AccountError("its privacy account is from a later FedLTF. Upgrade FedLTF")
        return _Runs(runs=content["runs"]).runs
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise AccountError(
            "its privacy account, account.json among its records, is lost or damaged, so what it "
            "has spent is unknown. Restore that file from a backup"
        ) from error


def _weakest_unit(runs: dict[str, _Run]) -> Unit:
    return "group" if {run.unit for run in runs.values() if run.releases} == {"group"} else "image"


def _epsilon(cost: float, delta: float) -> float:
    return round(epsilon_at(cost, delta), _DIGITS)


def _sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _flush_names(folder: Path) -> None:
    """Make a rename last through a power cut. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
