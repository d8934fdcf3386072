"""Every method and every objective at preset=quick, on the same wrong labels."""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import machine, verdict
from fedltf_core.settings.catalogue import choices

_NO_DEFENCE = ("fedavg", "fedprox", "finetune_ce")


def compare(out: Path, jobs: int, *overrides: str) -> list[dict[str, Any]]:
    """Run a sweep, and return the rows of its results.csv.

    All sweeps share the folder, so that they share BYOL's stage 1 and skip what is done.
    """
    command = [sys.executable, "-m", "fedltf", "compare", "device=cpu", "report.draw=false"]
    subprocess.run([*command, *overrides, f"output_dir={out}", f"--jobs={jobs}"], check=True)
    return list(csv.DictReader((out / "results.csv").read_text("utf-8").splitlines()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(machine(), flush=True)
    out, jobs, seed = arguments.out, arguments.jobs, f"seed={arguments.seed}"

    names = sorted(choices("method"), key=lambda name: name != "fedltf")
    methods = {r["method"]: r for r in compare(out, jobs, seed, f"method={','.join(names)}")}
    probing, objectives = (seed, "method=fedltf_stage2"), f"ssl={','.join(choices('ssl'))}"
    probes = {r["ssl"]: r for r in compare(out, jobs, *probing, objectives)}
    (random,) = compare(out, jobs, *probing, "pretrain.rounds=0")

    rows = {**methods, **{f"ssl={name}": row for name, row in probes.items()}, "random": random}
    figures = ("test_accuracy", "best_test_accuracy", "seconds")
    table = {name: [float(row[key]) for key in figures] for name, row in rows.items()}
    (out / "methods.json").write_text(json.dumps(table, indent=2))
    print("| Run | Last round | Best round | Seconds |\n|---|---|---|---|")
    for name, (final, best, seconds) in table.items():
        print(f"| `{name}` | {final:.2f} | {best:.2f} | {seconds:.0f} |")
    last = {name: figures[0] for name, figures in table.items()}
    robust = [name for name in methods if name not in _NO_DEFENCE]
    return verdict(
        {f"{name} ends above fedavg": last[name] > last["fedavg"] for name in robust}
        | {
            f"{name} beats a random encoder": last[f"ssl={name}"] > last["random"]
            for name in probes
        }
    )


if __name__ == "__main__":
    sys.exit(main())
