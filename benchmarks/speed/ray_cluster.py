"""A Ray cluster of two machines against the in-process runtime. Needs root."""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.deployment.network import Machine, ip, machines
from benchmarks.measure import same_model, timed_run, verdict

JOB = ("preset=smoke", "device=cpu", "data.train_images=2000", "data.test_images=1000")


def trains(machine: Machine) -> bool:
    """Say whether one of a machine's Ray workers has loaded PyTorch, as only a site makes it."""
    for number in ip("netns", "pids", machine.namespace).split():
        try:
            process = psutil.Process(int(number))
            if "ray::ClientApp" in " ".join(process.cmdline()):
                return any("libtorch" in each.path for each in process.memory_maps())
        except psutil.Error:
            continue
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out.resolve()
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, machines(2) as hosts:
        address = f"{hosts[0].address}:6379"
        head = ("--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={scratch}")
        for host, role in zip(hosts, (head, (f"--address={address}",)), strict=True):
            options = (f"--node-ip-address={host.address}", "--num-cpus=1", "--block", *role)
            host.start(out / f"{host.address}.log", "ray", "start", *options).wait_for(
                "Ray runtime started"
            )
        options = (*JOB, "runtime=ray", f"ray.address={address}", f"output_dir={out / 'cluster'}")
        running, busy = hosts[0].start(out / "cluster.log", "fedltf", "run", *options), set()
        while running.process.poll() is None:
            busy |= {host for host in hosts if host not in busy and trains(host)}
            time.sleep(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    expected = timed_run(out / "in-process", *JOB).summary["test_accuracy"]
    accuracy = json.loads((out / "cluster/summary.json").read_bytes())["test_accuracy"]
    print(f"Cluster {accuracy}%, in-process {expected}%")
    return verdict(
        {
            "both machines trained": len(busy) == 2,
            "the same accuracy": accuracy == expected,
            "the same weights": same_model(out / "cluster", out / "in-process"),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
