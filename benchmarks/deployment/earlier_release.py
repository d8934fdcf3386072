"""Go on from a deployment that an earlier release made and used. Needs root."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.deployment.network import SITES, Deployment, machines
from benchmarks.measure import machine, verdict
from fedltf.deploy.site_status import site_status

FROZEN = ("method=fedltf_plus", "model=wavelet_cnn", "finetune.rounds=0")
PRIVATE = (
    *("privacy.epsilon=2", f"data.classes={','.join(map(str, range(10)))}"),
    *("data.channels=1", "data.image_size=28"),
)
SHORT = ("preset=smoke", "method=fedavg", "model=small_cnn", "train.rounds=12", "data.holdout=0")
SECURE = "privacy.secure_aggregation=true"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("earlier", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    print(machine(), flush=True)
    with machines(4) as hosts:
        deployment = Deployment(out, hosts, release=arguments.earlier.resolve())
        north = deployment.folder / "sites" / "north"
        deployment.start_all()
        spent = deployment.train("private", *FROZEN, *PRIVATE, SECURE).process.wait()
        deployment.train("stopped", *SHORT, SECURE).wait_for("train round 1/")
        deployment.fedltf("stop", "deploy", "stop", deployment.folder).process.wait()
        deployment.stop_all()
        images = sorted(
            file.relative_to(out / "images/north") for file in out.glob("images/north/*/*")
        )
        rows = "".join(f"{path},{path.parent}\n" for path in images[:6])
        (north / "reviews.csv").write_text(f"path,label\n{rows}")
        keys = {
            file: file.read_bytes()
            for file in deployment.folder.rglob("*key*")
            # A round's keys are erased after use.
            if file.is_file() and "work" not in file.relative_to(out).parts
        }

        deployment.release = None
        started = deployment.start_all()
        resumed = deployment.fedltf("resume", "resume", out / "stopped")
        deployment.approve(lambda: resumed.process.poll() is not None)
        codes = [spent, resumed.process.wait()]
        codes.append(deployment.approved("fresh", *FROZEN).process.wait())
        said = [started[name].log.read_text().count("from an earlier FedLTF") for name in SITES]
    summary, privacy = (
        json.loads((out / "fresh/summary.json").read_bytes()),
        site_status(north)["privacy"],
    )
    return verdict(
        {
            "its stopped run resumes, and a new one trains": codes == [0, 0, 0],
            "the new one has secure sums": summary["privacy"]["secure_aggregation"],
            "each site says once what has changed": said == [1, 1, 1],
            "the keys are the same": all(file.read_bytes() == key for file, key in keys.items()),
            "the reviews are applied": summary["reviewed"] == 6,
            "the spent epsilon is kept": privacy["epsilon_spent"] == 2,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
