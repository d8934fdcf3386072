"""Each run of a sweep: its folder and its state, and the workers that it is handed to."""

import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from fedltf.compare.grid import Cell, Sweep, content_of
from fedltf.compare.worker import FREE
from fedltf.processes import NO_TELEMETRY
from fedltf_core.data.sources import load_dataset
from fedltf_core.errors import DataError, FedLTFError, RunError
from fedltf_core.events import Event, decode_event, emit
from fedltf_core.fingerprint import code_fingerprint, run_fingerprint
from fedltf_core.wire.weights import digest, pack
from server_app.planning.plan import Plan
from server_app.planning.preflight import preflight
from server_app.planning.reuse import STAGE1, Stage1Fingerprint, finished_stage1, hashed
from server_app.records.run_folder import RunFolder
from server_app.report.run_report import lacks_report

EVALUATION_FILE = "evaluation.json"
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.]+")
_SECONDS_TO_STOP = 30
Inbox = SimpleQueue[tuple["_Worker", Event | None]]  # None says that the process has ended.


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


class _Worker:
    """A process of worker.py. `done` is the finished fraction of its run."""

    def __init__(self, jobs: int, inbox: Inbox) -> None:
        self.run: Run | None = None
        self.done = 0.0
        self.last_output: deque[str] = deque(maxlen=3)
        threads = {"OMP_NUM_THREADS": str(threads_for(jobs))} if jobs > 1 else {}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedltf.compare.worker"],
            env={**threads, **os.environ, **NO_TELEMETRY},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        threading.Thread(target=self._forward_events, args=[inbox], daemon=True).start()

    def start(self, run: Run, stage1: Path | None) -> None:
        assert self._process.stdin is not None
        assert run.folder is not None
        self.run, self.done = run, 0.0
        overrides = run.cell.overrides + [f"{STAGE1}.from={stage1}"] * bool(stage1)
        request = {
            "folder": str(run.folder.path),
            "overrides": overrides,
            "settings": content_of(run.cell.settings),
            "protocol": None if run.evaluation else run.cell.protocol,
            "protocol_overrides": run.cell.protocol_overrides,
        }
        with suppress(OSError):  # If it has died, the inbox will soon say so.
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def close_input(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()

    def wait(self) -> int:
        try:
            return self._process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _forward_events(self, inbox: Inbox) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                if event := decode_event(line):
                    inbox.put((self, event))
                else:
                    self.last_output.append(line.strip())
        inbox.put((self, None))


def threads_for(jobs: int) -> int:
    """Share the cores among the jobs, unless the user has fixed a job's threads."""
    return max(1, torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else jobs))


def train_all(runs: Sequence[Run], folder: Path, jobs: int, ended: Callable[[Run], None]) -> None:
    """Bring each run to its end, or give it an `error`."""
    waiting, workers, inbox, finished = list(runs), list[_Worker](), Inbox(), 0
    try:
        while waiting or any(worker.run for worker in workers):
            busy = [worker.run for worker in workers if worker.run]
            if len(busy) < jobs and (ready := next(_startable(waiting, busy, folder), None)):
                if len(busy) == len(workers):
                    workers.append(_Worker(jobs, inbox))
                waiting = [run for run in waiting if run is not ready[0]]
                next(worker for worker in workers if not worker.run).start(*ready)
                continue
            worker, event = inbox.get()
            if event is None:
                workers.remove(worker)
                _record_crash(worker)
            if not (run := worker.run):
                continue
            if event is None or event == FREE:
                worker.run, worker.done, finished = None, 0.0, finished + 1
                ended(run)
            elif event.kind == "failure":
                run.error = (DataError if event.exit_code == 2 else RunError)(event.text)
            elif event.kind in ("tick", "round"):
                worker.done = event.done
                done = (finished + sum(each.done for each in workers)) / len(runs)
                emit(Event("tick", f"Run {finished + 1}/{len(runs)}", done))
    finally:
        for worker in workers:
            worker.close_input()
        for worker in workers:
            worker.wait()


def _startable(
    waiting: Sequence[Run], busy: Sequence[Run], folder: Path
) -> Iterator[tuple[Run, Path | None]]:
    """Yield each run that need not wait for a stage 1, with the folder to take that from."""
    finished = [(each, finished_stage1(each)) for each in sorted(folder.iterdir()) if each.is_dir()]
    # One that has begun goes first, since it may be part of the way through that stage.
    for run in sorted(waiting, key=lambda run: not (run.folder and run.folder.holds_a_run)):
        source = next(
            (path for path, fingerprint in finished if fingerprint == run.fingerprint), None
        )
        if run.fingerprint is None or f"{STAGE1}.from" in run.cell.values:
            yield run, None
        elif source or all(other.fingerprint != run.fingerprint for other in busy):
            yield run, source


def _record_crash(worker: _Worker) -> None:
    worker.close_input()
    code = worker.wait()
    if (run := worker.run) and run.status != "completed":  # Else it died drawing the report.
        assert run.folder is not None
        why = f"Its process died with code {code}, perhaps for lack of memory."
        run.error = RunError(" ".join([why, *worker.last_output]))
        run.folder.mark_ended("failed", str(run.error))
