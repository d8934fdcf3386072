"""The rows that stand beside the FedLTF paper's, each at 20 sites. A run that is there is kept."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import machine, timed_run, verdict

_MNIST = "data=table data.labels={data}/mnist.npz data.near_duplicates=false data.look_alikes=false"
_FASHION = "data=fashion_mnist preset=cpu"
_FROZEN = (
    "method=fedltf_plus finetune.rounds=0 model=pretrained model.name=facebook/dinov2-small "
    "partition.sites=20 data.train_images=10000"
)
_FOLDER = "data=folder data.path={{data}}/{0}/train data.test={{data}}/{0}/test"
_WORST = (
    "data=table data.path={data}/cifar10 data.labels={data}/cifar10n-worst.csv.gz "
    "data.test={data}/cifar10/test"
)
_HALF, _HEAVY = (f"noise=symmetric noise.rate={rate}" for rate in (0.5, 0.7))
_ONE_WAY = "noise=asymmetric noise.rate=0.4"
_DIGITS = "noise.map=2:7,3:8,5:6,6:5"
# One column of FedDual's Table 5, with a fifth of its rounds.
_FEDDUAL = (
    f"{_MNIST} preset=paper model=lenet5 partition.sites=100 federation.fraction=0.1 noise=dcan "
    "noise.kind=pairflip noise.rate=0.4 train.rounds=60 train.batch_size=32"
)
_NEIGHBOURS = "train.neighbours=5 train.warmup=0.1667"  # 10 rounds.


class Row(NamedTuple):
    overrides: str
    floor: float | None = None


ROWS = {
    "mnist-symmetric": Row(f"method=fedltf_plus {_MNIST} preset=cpu {_HEAVY}", 98.21),
    "mnist-asymmetric": Row(f"method=fedltf_plus {_MNIST} preset=cpu {_ONE_WAY} {_DIGITS}", 96.27),
    "mnist-fedltf": Row(
        f"method=fedltf {_MNIST} preset=quick partition.sites=20 data.train_images=6000 {_HEAVY}"
    ),
    **{
        f"feddual-{name}": Row(f"method={name} {_FEDDUAL} {own}")
        for name, own in (("fedavg", ""), ("fedprox", "train.mu=0.01"), ("fedknn", _NEIGHBOURS))
    },
    "fashion-symmetric": Row(f"method=fedltf_plus {_FASHION} {_HEAVY}", 89.41),
    "fashion-asymmetric": Row(f"method=fedltf_plus {_FASHION} {_ONE_WAY}", 90.33),
    "cifar10-symmetric": Row(
        f"{_FROZEN} {_FOLDER.format('cifar10')} data.test_images=4000 {_HALF}", 96
    ),
    "cifar10-worst": Row(f"{_FROZEN} {_WORST} data.test_images=4000", 95),
    "cifar10-worst-tuned": Row(f"{_FROZEN} {_WORST} data.test_images=4000 probe.ridge=100", 95),
    "cifar100-symmetric": Row(
        f"{_FROZEN} {_FOLDER.format('cifar100')} data.test_images=2000 {_HALF}", 72
    ),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("rows", nargs="+", choices=[*ROWS, "all"])
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    arguments = parser.parse_args()
    data, out, floors = arguments.data.resolve(), arguments.out.resolve(), {}
    os.environ["FEDLTF_CACHE"] = str(out / "cache")
    print(machine(), flush=True)
    for name in ROWS if "all" in arguments.rows else arguments.rows:
        overrides = [each.format(data=data) for each in ROWS[name].overrides.split()]
        print(shlex.join(["fedltf", "run", *overrides]), flush=True)
        if not (out / name).exists():
            timed_run(out / name, *overrides, "report.draw=false")
        accuracy = json.loads((out / name / "summary.json").read_bytes())["test_accuracy"]
        if floor := ROWS[name].floor:
            floors[f"{name}: at least {floor}: {accuracy}"] = accuracy >= floor
    return verdict(floors)


if __name__ == "__main__":
    sys.exit(main())
