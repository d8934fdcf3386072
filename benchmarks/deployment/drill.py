"""A deployment loses a site, has one freeze in mid-upload, and loses its server. Needs root."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from benchmarks.deployment.network import SITES, Deployment, Running, machines
from benchmarks.measure import same_model, timed_run, verdict

JOB = (
    *("preset=smoke", "model=resnet18", "data.image_size=8", "data.holdout=0"),
    *("probe.rounds=1", "finetune.rounds=3"),
)


def ended(running: Running, since: float) -> int:
    """Wait for a process, print how long it took since a monotonic time, and return its code."""
    code = running.process.wait()
    print(f"  exit {code} after {time.monotonic() - since:.0f} s", flush=True)
    return code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out.resolve()
    run, codes = out / "run", []
    with machines(4) as hosts:
        deployment = Deployment(out, hosts)
        deployment.start_server()
        sites = {name: deployment.start_site(name) for name in SITES}
        options = (*JOB, "federation.round_timeout=90", f"output_dir={run}")
        training = deployment.fedltf("run", "deploy", "run", deployment.folder, *options)

        training.wait_for("pretrain round 1/2")
        print("Killing north.", flush=True)
        deployment.sites["north"].signal_all(signal.SIGKILL)
        codes.append(ended(training, time.monotonic()))
        deployment.start_site("north")

        (training := deployment.fedltf("resume", "resume", run)).wait_for("probe round 1/1")
        before = sites["south"].traffic()[1]
        while (sent := sites["south"].traffic()[1] - before) < 10e6:
            time.sleep(0.002)
        deployment.sites["south"].signal_all(signal.SIGSTOP)
        print(f"Froze south after {sent / 1e6:.0f} MB of its 45 MB reply.", flush=True)
        codes.append(ended(training, time.monotonic()))
        deployment.sites["south"].signal_all(signal.SIGCONT)

        (training := deployment.fedltf("resume", "resume", run)).wait_for("finetune round 1/3")
        print("Killing the server's machine.", flush=True)
        deployment.server.signal_all(signal.SIGKILL)
        training.process.wait()
        deployment.start_server()
        codes.append(ended(deployment.fedltf("resume", "resume", run), time.monotonic()))

    os.environ["OMP_NUM_THREADS"] = "1"
    timed_run(out / "simulated", *JOB, "data=sites", f"data.path={deployment.images}")
    resumes = json.loads((run / "summary.json").read_bytes())["resumes"]
    print(*resumes, sep="\n")
    causes = ("north: ", "south: ", "killed")
    return verdict(
        {
            "it stops twice, and then finishes": codes == [1, 1, 0],
            "the summary names each event": len(resumes) == 3
            and all(map(str.__contains__, resumes, causes)),
            "the weights are those of an undisturbed simulation": same_model(
                run, out / "simulated"
            ),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
