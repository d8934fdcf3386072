"""Check and time the GPU path, on the bundled sample. It is sized to end within five minutes."""

import argparse
import statistics
import sys
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

if not __package__:  # Run as a script, perhaps on a machine where nothing can be installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import fedltf
from benchmarks.measure import intercept, verdict
from benchmarks.speed.byol_step import step_seconds

_PAPERS_SIZES = "preset=paper data=sample data.image_size=32 partition.sites=2"
_PHASES = {
    "fedltf": ("pretrain", "probe", "finetune"),
    "fedltf_plus": ("pretrain", "finetune"),
    "fedavg": ("train",),
    "fedlsr": ("train",),
}
_WAIT = "synchronizing CUDA operation"


def count_waits(device: str) -> list[int]:
    """Return a list that gets the CPU's waits for the GPU in each step but a round's first."""
    waits: list[int] = []

    def watched(train_locally: Any, module: Any, batch_loss: Any, **details: Any) -> Any:
        marks = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")

            def marking(rows: torch.Tensor) -> Any:
                marks.append(sum(_WAIT in str(each.message) for each in caught))
                return batch_loss(rows)

            loss = train_locally(module, marking, **details)
        waits.extend(after - before for before, after in pairwise(marks[1:]))
        return loss

    intercept("client_app.job", "train_locally", watched)
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("warn")
    return waits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for the runs at the paper's sizes")
    parser.add_argument("--out", type=Path, required=True, help="a new folder for the runs")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script")
    parser.add_argument("--steps", type=int, default=20, help="timed BYOL steps")
    arguments = parser.parse_args()
    device, began, targets = arguments.device, time.monotonic(), {}

    def run(name: str, *overrides: str) -> dict[str, Any]:
        place = f"output_dir={arguments.out / name}"
        return fedltf.run("report.draw=false", place, *overrides, quiet=True).summary

    probe = ("method=fedltf_plus", "finetune.rounds=0")
    here, there = (run(f"probe-{n}", *probe, f"device={d}") for n, d in enumerate((device, "cpu")))
    ours, cpus = here["test_accuracy"], there["test_accuracy"]
    print(f"Probe: {ours}% on {here['hardware']}, {cpus}% on the CPU")
    targets["the probe is within a point of the CPU's"] = abs(ours - cpus) <= 1
    if arguments.steps:
        plain, ours = (
            128 / statistics.median(step_seconds(side, arguments.steps, device))
            for side in ("plain", "ours")
        )
        print(f"BYOL step: plain {plain:.0f} images/s, ours {ours:.0f}")

    waits = count_waits(device)
    for method, phases in _PHASES.items():
        waits.clear()
        short = [f"{phase}.{key}=1" for phase in phases for key in ("rounds", "local_epochs")]
        sizes = [*_PAPERS_SIZES.split(), *arguments.overrides]
        summary = run(method, f"method={method}", f"device={device}", *sizes, *short)
        print(f"{method}: {summary['seconds']:.1f} s, {sum(waits)} waits in {len(waits)} steps")
        targets[f"no step of {method} waits"] = bool(waits) and not any(waits)
    if device != "cpu":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")
    return verdict(targets | {"within five minutes": time.monotonic() - began <= 300})


if __name__ == "__main__":
    sys.exit(main())
