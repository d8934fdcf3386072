"""What secure sums cost: their rounding, a frozen probe's accuracy, and time and memory."""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

import fedltf
from benchmarks.measure import machine, timed_run, verdict
from benchmarks.user_data.image_sets import CLASSES, Cifar, Recipe
from fedltf_core.privacy.sum_layout import Arrays, SumLayout

SECURE = "privacy.secure_aggregation=true"
_PROBE = (
    "method=fedltf_plus model=pretrained model.name=timm/resnet18.a1_in1k data.image_size=128 "
    "finetune.rounds=0 partition.sites=10 data=folder device=cpu"
)
_FEDAVG = "method=fedavg preset=smoke data.test_images=100 report.draw=false train.max_batches=1"
_FLOAT32_STEP = float(np.finfo(np.float32).eps)


def rounding(out: Path) -> dict[str, bool]:
    """Add the sites' own values up in float64 beside each secure sum, and compare the two."""
    exact: dict[str, Any] = defaultdict(float)
    errors: dict[str, float] = defaultdict(float)
    encode, decode = SumLayout.encode, SumLayout.decode

    def encoding(layout: SumLayout, sent: Arrays, own: tuple[Arrays, Arrays], **site: int) -> Any:
        weight = site["images"] / layout.total_images if layout.total_images else 1
        for name, values in (own[0] | own[1]).items():  # type: ignore[operator]
            exact[name] += np.multiply(values, weight, dtype=np.float64)
        return encode(layout, sent, own, **site)

    def decoding(layout: SumLayout, *arguments: Any, sites: int) -> Any:
        models, statistics = decode(layout, *arguments, sites=sites)
        for kind, arrays in (("weights", models), ("statistics", statistics)):
            for name, values in arrays.items():
                if values.dtype.kind == "f":
                    errors[kind] = max(errors[kind], _error(values, exact[name]))
        exact.clear()
        return models, statistics

    with patch.multiple(SumLayout, encode=encoding, decode=decoding):
        for name, run in {
            "resnet18": f"{_FEDAVG} model=resnet18 data.train_images=640 train.rounds=2",
            "plus": "method=fedltf_plus preset=smoke report.draw=false",
        }.items():
            overrides = (*run.split(), "partition.sites=10", "device=cpu", SECURE)
            fedltf.run(*overrides, f"output_dir={out / f'rounding-{name}'}", quiet=True)
    print(
        "10 sites; the largest error of a decoded sum, relative to its value or to 1 if that is "
        f"more: weights {errors['weights']:.1e}, statistics {errors['statistics']:.1e}"
    )
    return {
        "weights are within a step of float32": errors["weights"] <= _FLOAT32_STEP,
        "statistics are within 1e-12": errors["statistics"] <= 1e-12,
    }


def _error(decoded: NDArray[Any], exact: NDArray[np.float64]) -> float:
    return float((np.abs(decoded - exact) / np.maximum(np.abs(exact), 1)).max())


def probe(out: Path, cifar: Cifar) -> dict[str, bool]:
    """Fit the probe on 3,000 images with CIFAR-10N's `worst` labels, and test it on 2,000."""
    data = out.parent / "probe-data"
    if not data.exists():
        Recipe(dict.fromkeys(CLASSES, 300), "worst", test_images=200).draw(cifar, 0).write(data)
    run = (*_PROBE.split(), f"data.path={data / 'images'}", f"data.test={data / 'test'}")
    clear, secure = (
        timed_run(out / f"probe-{name}", *run, "report.draw=false", *more).summary["test_accuracy"]
        for name, more in (("clear", ()), ("secure", (SECURE,)))
    )
    return {"a frozen probe's accuracy is within 0.1 point": abs(clear - secure) <= 0.1}


def many_sites(out: Path) -> dict[str, bool]:
    """Time rounds of one batch for each site, so that the protocol is nearly all of the cost."""
    heap = {}
    for model, sites in (("small_cnn", 50), ("resnet18", 10), ("resnet18", 50)):
        run = f"{_FEDAVG} model={model} train.rounds=1 partition.sites={sites}".split()
        run.append(f"data.train_images={16 * sites}")
        for name, more in (("clear", ()), ("secure", (SECURE,))):
            result = timed_run(out / f"{model}-{sites}-{name}", *run, *more, stop_when_trained=True)
            print(f"  its round: {result.phase('train')['seconds']:.1f} s", flush=True)
            heap[model, sites, name] = result.heap_gb
    growth = heap["resnet18", 50, "secure"] - heap["resnet18", 10, "secure"]
    return {"40 more sites take less memory than 4 more copies of ResNet-18": growth < 4 * 0.045}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["rounding", "probe", "sites"])
    parser.add_argument("--images", type=Path, help="CIFAR-10's train/ and test/, for the probe")
    parser.add_argument("--labels", type=Path, help="cifar10n-worst.csv.gz, for the probe")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    arguments = parser.parse_args()
    if "probe" in arguments.parts and not (arguments.images and arguments.labels):
        parser.error("probe needs --images and --labels")
    os.environ["FEDLTF_CACHE"] = str(arguments.out.resolve() / "cache")
    print(machine(), flush=True)
    targets: dict[str, bool] = {}
    for part in arguments.parts:
        shutil.rmtree(out := arguments.out.resolve() / f"secure-sums-{part}", ignore_errors=True)
        if part == "probe":
            targets |= probe(out, Cifar(arguments.images, [arguments.labels]))
        else:
            targets |= rounding(out) if part == "rounding" else many_sites(out)
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
