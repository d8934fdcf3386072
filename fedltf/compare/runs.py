"""Each run of a sweep: its folder, what it may share, and how it stands."""

import json
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from fedltf.compare.grid import Cell, Sweep
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.fingerprint import code_fingerprint, run_fingerprint
from fedltf_core.wire.weights import digest, pack
from server_app.planning.plan import Plan
from server_app.planning.preflight import preflight
from server_app.planning.reuse import Stage1Fingerprint, hashed
from server_app.records.run_folder import RunFolder
from server_app.report.redraw import lacks_report

EVALUATION_FILE = "evaluation.json"
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.]+")


@dataclass
class Run:
    """One that was refused before training has an `error`, and no folder.

    Attributes:
        label: The swept values that it has.
        fingerprint: Runs with the same one share stage 1.
    """

    cell: Cell
    label: str
    folder: RunFolder | None = None
    fingerprint: Stage1Fingerprint | None = None
    error: FedLTFError | None = None

    @property
    def summary(self) -> dict[str, Any]:
        return (self.folder and self.folder.read_summary()) or {}

    @property
    def evaluation(self) -> dict[str, Any]:
        """Its protocol's scores, if this code gave them."""
        if not self.folder:
            return {}
        try:
            scores = dict(json.loads((self.folder.path / EVALUATION_FILE).read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}
        return scores if scores.get("code") == evaluation_fingerprint() else {}

    @property
    def needs_work(self) -> bool:
        if self.error or not self.folder:
            return False
        return self.status != "completed" or lacks_report(self.folder)

    @property
    def status(self) -> str:
        if self.error:
            return "failed"
        status = self.summary.get("status")
        if status == "completed" and (not self.cell.protocol or self.evaluation):
            return "completed"
        return "pending" if status is None else "unfinished"


def evaluation_fingerprint() -> str:
    return code_fingerprint(packages=("fedltf",))


def plan_run(sweep: Sweep, cell: Cell) -> tuple[Run, Plan | None]:
    """Make a run's checks. Its folder's name holds a hash of its settings, data and code."""
    run = Run(cell, label_of(sweep, cell))
    try:
        plan = preflight(cell.settings, needs_disk=False)  # It may be finished already.
        dataset = load_dataset(plan.settings.data)
        if cell.protocol and not len(dataset.test):
            raise DataError("A protocol needs a test set. Name one with data.test.")
    except FedLTFError as error:
        run.error = error
        return run, None
    truth = dataset.train.true_labels
    data = [plan.inventory.images, hashed(None if truth is None else truth.tolist())]
    if plan.reviews:
        data.append(hashed([astuple(review) for review in plan.reviews]))
    weights = digest(pack(plan.network)) if plan.settings.model.starts_trained else ""
    stamp = hashed(
        [cell.identity, data, dataset.train.labels.tolist(), weights, run_fingerprint()]
    )[:10]
    words = [cell.settings.method, *(cell.values.get(k, "") for k in sweep.keys if k != "method")]
    name = _UNSAFE_IN_A_NAME.sub("-", " ".join(Path(word).name for word in words))[:80].strip("-.")
    earlier = (each for each in sweep.folder.glob(f"*-{stamp}") if each.is_dir())
    run.folder, run.fingerprint = (
        RunFolder(next(earlier, sweep.folder / f"{name}-{stamp}")),
        plan.fingerprint,
    )
    return run, plan


def label_of(sweep: Sweep, cell: Cell) -> str:
    swept = [f"{key}={cell.values[key]}" for key in sweep.keys if key in cell.values]
    return " ".join(swept) or f"method={cell.settings.method}"
