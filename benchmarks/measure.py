"""What the benchmarks share: a timed run of the command line, and a record of the machine."""

import csv
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fedltf_core.hardware import has_bf16

HAS_BF16 = has_bf16(torch.device("cpu"))


@dataclass(frozen=True)
class Measured:
    """A run's summary.json, and what its process took.

    Attributes:
        peak_gb: The most resident memory, mapped files included.
        heap_gb: The most resident memory that no file backs.
    """

    summary: dict[str, Any]
    seconds: float
    peak_gb: float
    heap_gb: float

    def phase(self, name: str) -> dict[str, Any]:
        phases: list[dict[str, Any]] = self.summary["phases"]
        return next(phase for phase in phases if phase["name"] == name)


def timed_run(
    folder: Path, *overrides: str, stop_after: float | None = None, stop_when_trained: bool = False
) -> Measured:
    """Run `fedltf run` on the CPU as a process of its own, start-up included.

    With `stop_after`, the run is interrupted after that many seconds. With `stop_when_trained`,
    it is as soon as it has its model, before it lists the suspects.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "fedltf", "run", "device=cpu", *overrides]
    started = time.monotonic()
    with folder.with_name(f"{folder.name}.log").open("w") as log:
        process = subprocess.Popen([*command, f"output_dir={folder}"], stdout=log)
        heap, stopped = 0, False
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            heap = max(heap, heap_bytes(process.pid))
            late = stop_after and time.monotonic() - started > stop_after
            trained = stop_when_trained and (folder / "model.safetensors").exists()
            if (late or trained) and not stopped:
                process.terminate()
                stopped = True
            time.sleep(0.1)
        _, status, usage = ended
    seconds = time.monotonic() - started
    if os.waitstatus_to_exitcode(status) != (130 if stopped else 0):
        raise SystemExit(f"{' '.join(command)} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = Measured(
        json.loads((folder / "summary.json").read_bytes()), seconds, peak_bytes / 1e9, heap / 1e9
    )
    memory = f"{result.peak_gb:.2f} GB ({result.heap_gb:.2f} heap)"
    phases = "; ".join(
        f"{p['name']} {p['test_accuracy']} after {p['rounds']} rounds "
        f"(best {p['best_test_accuracy']} in round {p['best_round']})"
        for p in result.summary["phases"]
        if p["test_accuracy"] is not None
    )
    print(
        f"{folder.name}: {seconds:.0f} s, {memory}; {phases}",
        flush=True,
    )
    return result


def heap_bytes(pid: int) -> int:
    """Return a process's resident memory that no file backs. It is 0 except on Linux."""
    try:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def suspects_in(folder: Path) -> list[dict[str, str]]:
    """Return the rows of every site's suspects.csv in a run folder."""
    files = sorted(folder.glob("sites/*/suspects.csv"))
    return [row for file in files for row in csv.DictReader(file.read_text("utf-8").splitlines())]


def same_model(first: Path, second: Path) -> bool:
    """Say whether two run folders have equal final weights."""
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def machine() -> str:
    """Describe what the figures were measured on."""
    processor = torch.cpu.get_capabilities().get("cpu_name", "unknown processor")
    precision = "with" if HAS_BF16 else "without"
    threads = torch.get_num_threads()
    return f"{processor} {precision} bf16, {threads} threads, torch {torch.__version__}"


def verdict(targets: dict[str, bool]) -> int:
    """Print whether each target is met, and return the exit code."""
    for target, met in targets.items():
        print(f"{'met   ' if met else 'MISSED'} {target}")
    return 0 if all(targets.values()) else 1
