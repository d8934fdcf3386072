"""Kill one run twenty times at random moments, and compare it with one that was left alone."""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.measure import same_model, timed_run, verdict

KILLS = 20
JOB = (
    *("preset=smoke", "device=cpu", "data.train_images=400", "data.test_images=200"),
    *("pretrain.rounds=14", "probe.rounds=14", "finetune.rounds=14", "probe.local_epochs=30"),
    *("aggregator=momentum", "federation.fraction=0.75"),
)


def rounds_in(folder: Path) -> list[tuple[str, int]]:
    """Return the phase and the number of each whole line of metrics.jsonl."""
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(line["phase"], line["round"]) for line in map(json.loads, lines)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    straight, folder = arguments.out / "straight", arguments.out / "killed"
    timed_run(straight, *JOB)
    expected, rng = rounds_in(straight), random.Random(arguments.seed)
    seconds = [
        json.loads(line)["seconds"]
        for line in (straight / "metrics.jsonl").read_text().splitlines()
    ]

    command, landed = ["run", *JOB, f"output_dir={folder}"], Counter[str]()
    for after in sorted(rng.sample(range(len(expected)), KILLS)):
        with subprocess.Popen(
            [sys.executable, "-m", "fedltf", *command], stdout=subprocess.PIPE, text=True
        ) as process:
            assert process.stdout is not None
            next((line for line in process.stdout if line.startswith("Method")), None)
            while len(rounds_in(folder)) < after and process.poll() is None:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, seconds[after]))
            process.kill()
        if process.returncode == -9:
            landed[expected[min(len(rounds_in(folder)), len(expected) - 1)][0]] += 1
        command = ["resume", str(folder)]
    subprocess.run(
        [sys.executable, "-m", "fedltf", *command], stdout=subprocess.DEVNULL, check=True
    )
    print(f"Kills by phase: {dict(landed)}")
    return verdict(
        {
            f"{KILLS} kills, in all phases": landed.total() == KILLS and len(landed) == 3,
            "the weights are bit-identical": same_model(folder, straight),
            "each round is in metrics.jsonl once": rounds_in(folder) == expected,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
