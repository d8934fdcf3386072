"""Seconds and bytes per deployed round: with secure sums and in the clear. Needs root."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.deployment.network import Deployment, Running, machines
from benchmarks.measure import machine, verdict

ROUNDS = 5
JOB = (
    *("preset=smoke", "method=fedavg", "model=resnet18", "data.image_size=8", "data.holdout=0"),
    f"train.rounds={ROUNDS}",
)


def per_round(name: str, training: Running, server: Running) -> tuple[float, float]:
    """Time the rounds after the first, and count the bytes on the server's wire meanwhile."""
    training.wait_for("train round 1/")
    began, before = time.monotonic(), server.traffic()
    training.wait_for(f"train round {ROUNDS}/")
    seconds, after = (time.monotonic() - began) / (ROUNDS - 1), server.traffic()
    training.process.wait()
    up, down = (
        (late - early) / (ROUNDS - 1) / 1e6 for early, late in zip(before, after, strict=True)
    )
    print(f"{name}: {seconds:.1f} s, {up:.2f} MB up and {down:.2f} MB down per round", flush=True)
    return seconds, up + down


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out.resolve()
    print(machine(), flush=True)
    with machines(4) as hosts:
        deployment = Deployment(out, hosts)
        server = deployment.start_all()["server"]
        masked = per_round("With secure sums", deployment.approved("secure", *JOB), server)
        deployment.edit_policies("secure-aggregation = true", "secure-aggregation = false")
        running = deployment.approved("clear", *JOB, "privacy.secure_aggregation=false")
        clear = per_round("In the clear", running, server)
    print(
        f"That is {masked[0] / clear[0]:.2f} of the time, {masked[1] / clear[1]:.3f} of the bytes"
    )
    return verdict({"secure sums take at most 1.5 times as long": masked[0] <= 1.5 * clear[0]})


if __name__ == "__main__":
    sys.exit(main())
