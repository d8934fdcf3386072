"""Whether a GPU trains as the CPU does, and graphs, lanes and a resume as an unbroken eager run."""

import contextlib
import io
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import fedltf
from benchmarks.accelerator.runs import fallbacks_of, quiet_run, rounds_of
from benchmarks.measure import same_model
from fedltf.api import RunResult
from fedltf_core.settings.catalogue import choices
from server_app.records.checkpoints import Checkpoint, Checkpoints

Check = tuple[str, Callable[[], bool]]

_SMALL = "preset=smoke precision=fp32 data.train_images=400 data.test_images=100 data.image_size=16"
_FAST = ("execution.graphs=auto", "execution.lanes=2")
_MOST_LOSS_GAP = 0.05
_OBJECTIVES = {f"ssl={n}": f"method=fedltf_stage2 ssl={n}" for n in choices("ssl") if n != "byol"}
_EVERY_PART = (
    "method=fedltf_plus finetune.dropout=0 finetune.refresh=true finetune.layer_decay=0.8 "
    "finetune.mixup=1 finetune.augment.min_crop_area=0.6 finetune.augment.flip=0.5"
)
# Dropout draws other numbers on a GPU, so it is on only where both runs are there.
_CASES = {
    **{name: f"method={name}" for name in choices("method")},
    **_OBJECTIVES,
    "fedltf_plus": "method=fedltf_plus finetune.dropout=0",
    "augmented": _EVERY_PART,
}
_REPLAYED = {
    **{name: _CASES[name] for name in ("fedltf", "fedavg", "symmetric_ce", *_OBJECTIVES)},
    "fedltf_plus": "method=fedltf_plus finetune.dropout=0.3",
    "augmented": _EVERY_PART,
}
_PROBE = "method=fedltf_plus finetune.rounds=0 preset=smoke precision=fp32"


@contextlib.contextmanager
def exact_arithmetic() -> Iterator[None]:
    """By default cuDNN rounds fp32 to TF32, and may add in another order each time."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Agreement:
    """Makes the checks. The CPU's runs go on in other processes meanwhile.

    Args:
        only: The cases to run, by name; all if it is empty.
    """

    def __init__(self, out: Path, device: str, only: Sequence[str]) -> None:
        if unknown := set(only) - _CASES.keys():
            raise SystemExit(f"There is no case {min(unknown)}. They are: {', '.join(_CASES)}")
        self._out, self._device, self._names = out, device, list(only or _CASES)
        self._eager: dict[str, RunResult] = {}
        self._pool = ProcessPoolExecutor(
            max(1, min(4, (os.cpu_count() or 1) - 1)),
            multiprocessing.get_context("spawn"),
            initializer=torch.set_num_threads,
            initargs=(1,),
        )
        self._on_cpu: dict[str, Future[RunResult]] = {
            name: self._pool.submit(quiet_run, out / f"cpu-{name}", *text.split(), "device=cpu")
            for name, text in {
                "probe": _PROBE,
                **{name: f"{_SMALL} {_CASES[name]}" for name in self._names},
            }.items()
        }

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def eager_checks(self) -> list[Check]:
        return [
            ("the probe of fedltf_plus is within a point of the CPU's", self._probe),
            *((f"{n} trains as on the CPU", partial(self._method, n)) for n in self._names),
            ("a resume ends as an unbroken run does", partial(self._resume, "eager")),
        ]

    def graph_checks(self) -> list[Check]:
        names = [name for name in self._names if name in _REPLAYED]
        return [
            *((f"{n} trains alike in graphs and lanes", partial(self._graphs, n)) for n in names),
            ("so does a resume, in graphs and lanes", partial(self._resume, "fast", *_FAST)),
        ]

    def _probe(self) -> bool:
        here = quiet_run(self._out / "probe", *_PROBE.split(), f"device={self._device}").summary
        ours, cpus = here["test_accuracy"], self._on_cpu["probe"].result().summary["test_accuracy"]
        print(f"probe: {ours}% on {here['hardware']}, {cpus}% on the CPU")
        return bool(abs(ours - cpus) <= 1)

    def _method(self, name: str) -> bool:
        return _agree(name, self._eager_run(_CASES[name]), self._on_cpu[name].result())

    def _graphs(self, name: str) -> bool:
        fast = self._run(f"fast-{name}", *_REPLAYED[name].split(), *_FAST)
        for warning in (fallbacks := fallbacks_of(fast)):
            print(warning)
        eager = self._eager_run(_REPLAYED[name])
        return _agree(f"{name} in graphs and lanes", fast, eager) and not fallbacks

    def _resume(self, name: str, *overrides: str) -> bool:
        honest = Checkpoints.save

        def save_or_stop(checkpoints: Checkpoints, checkpoint: Checkpoint) -> None:
            if checkpoint.record.position.number == 2:  # The sites are a round ahead by then.
                raise KeyboardInterrupt
            honest(checkpoints, checkpoint)

        with (
            patch.object(Checkpoints, "save", save_or_stop),
            contextlib.suppress(KeyboardInterrupt),
        ):
            self._run(f"resumed-{name}", *overrides)
        with contextlib.redirect_stderr(io.StringIO()):
            resumed = fedltf.resume(self._out / f"resumed-{name}", quiet=True)
        agree = _agree(f"resume, {name}", resumed, self._eager_run(_CASES["fedltf"]))
        return agree and len(resumed.summary["resumes"]) == 1

    def _eager_run(self, overrides: str) -> RunResult:
        if overrides not in self._eager:
            self._eager[overrides] = self._run(overrides.replace(" ", "-"), *overrides.split())
        return self._eager[overrides]

    def _run(self, name: str, *overrides: str) -> RunResult:
        return quiet_run(self._out / name, *_SMALL.split(), f"device={self._device}", *overrides)


def _agree(name: str, run: RunResult, reference: RunResult) -> bool:
    ours, theirs = (
        [line["loss"] for line in rounds_of(each) if line.get("loss") is not None]
        for each in (run, reference)
    )
    # Some losses pass through 0, where no relative gap is small.
    gaps = [abs(a - b) / max(abs(b), 0.2) for a, b in zip(ours, theirs, strict=False)]
    gap = max(gaps) if gaps and len(ours) == len(theirs) else math.inf
    exact = ", and the weights are the same" if same_model(run.folder, reference.folder) else ""
    print(f"{name}: the losses differ by at most {gap:.2%}{exact}", flush=True)
    return gap <= _MOST_LOSS_GAP
