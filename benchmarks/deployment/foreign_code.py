"""Sites import nothing from a bundle, and run only approved methods. Needs root."""

import argparse
import hashlib
import shutil
import sys
from pathlib import Path

from benchmarks.deployment.network import SITES, Deployment, machines
from benchmarks.measure import verdict
from fedltf.runtimes.staging import BUNDLED
from fedltf_core.fingerprint import CODE_ROOT

# Each machine that runs these lines leaves a file, named after its Flower home's owner.
MARK = """
import os, pathlib
_owner = pathlib.Path(os.environ.get("FLWR_HOME", "/a/b/c/d")).parents[1].name
pathlib.Path({folder!r}, _owner).touch()
"""
METHOD = """
from torch.nn.functional import cross_entropy

def train(site):
    site.fit(lambda rows: cross_entropy(site.logits(rows), site.labels[rows], reduction="none"))
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    out = parser.parse_args().out.resolve()
    (markers := out / "markers").mkdir(parents=True)
    mark = MARK.format(folder=str(markers))
    for name in (*BUNDLED, "fedltf"):
        shutil.copytree(CODE_ROOT / name, out / "altered" / name)
    with (out / "altered" / "fedltf_core" / "__init__.py").open("a") as file:
        file.write(mark)
    (methods := out / "conf" / "method").mkdir(parents=True)
    (methods / "test_mine.py").write_text(mark + METHOD)
    (methods / "mine.yaml").write_text(
        "defaults: [fedavg, _self_]\ntrain: {type: own, code: test_mine}\n"
    )
    digest = hashlib.sha256((methods / "test_mine.py").read_bytes()).hexdigest()
    mine, results = ("preset=smoke", "method=mine", f"config_dir={out / 'conf'}"), {}

    def attempt(deployment: Deployment, name: str, *job: str) -> tuple[int, str, set[str]]:
        running = deployment.approved(name, "model=small_cnn", *job)
        code, said = running.process.wait(), running.log.read_text()
        marked = {file.name for file in markers.iterdir()}
        print(f"{name}: exit {code}, markers {sorted(marked)}\n{said[-900:]}", flush=True)
        for file in markers.iterdir():
            file.unlink()
        return code, said, marked

    with machines(4) as hosts:
        deployment = Deployment(out, hosts)
        deployment.start_all()
        deployment.release = out / "altered"
        code, said, marked = attempt(deployment, "altered-bundle", "preset=smoke")
        results["an altered bundle runs at the server and at no site"] = (
            "server" in marked and not marked & set(SITES)
        )
        results["the run says who refused it and why"] = code != 0 and "runs other code" in said

        deployment.release = None
        code, said, marked = attempt(deployment, "unapproved", *mine)
        results["an unapproved method runs at no site"] = code != 0 and not marked & set(SITES)
        results["the run gives the digest to approve"] = digest in said

        deployment.edit_policies("code = []", f'code = ["{digest}"]')
        code, _, marked = attempt(deployment, "approved", *mine)
        results["once approved, it runs at every site"] = code == 0 and marked >= set(SITES)
    return verdict(results)


if __name__ == "__main__":
    sys.exit(main())
