"""A site on a 1 Mbit/s uplink delivers the sums of fedltf_plus. Needs root."""

import argparse
import sys
import time
from pathlib import Path

from benchmarks.deployment.network import Deployment, machines, sample_sites
from benchmarks.measure import same_model, verdict

JOB = ("model=wavelet_cnn", "finetune.rounds=0")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out.resolve()
    with machines(4) as hosts:
        deployment = Deployment(out, hosts, sample_sites(out / "images", (150, 120, 90)))
        deployment.sites["west"].limit_uplink("1mbit")
        west, began = deployment.start_all()["west"], time.monotonic()
        code = deployment.approved("run", *JOB, "federation.round_timeout=600").process.wait()
        seconds, sent = time.monotonic() - began, west.traffic()[1]
        simulated = deployment.simulate("simulated", like="run")
    replies = (line.get("arrays", {}).values() for line in deployment.sent_by("west"))
    largest = max(sum(array["bytes"] for array in arrays) for arrays in replies)
    print(f"The run took {seconds:.0f} s. The largest reply had {largest / 1e6:.1f} MB,", end=" ")
    print(f"and the site sent {sent / 1e6:.1f} MB in all.")
    return verdict(
        {
            "a reply of over 16 MB arrives": code == 0 and largest >= 16e6,
            "the weights are the simulation's": code == 0 and same_model(out / "run", simulated),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
