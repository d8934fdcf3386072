"""CIFAR-10N through data=table on a frozen pretrained backbone, with cleanlab beside it."""

import argparse
import csv
import gzip
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import fedltf
from benchmarks.measure import TIME_ALLOWANCE, intercept, machine, suspects_in, verdict

BACKBONE = ("model=pretrained", "model.name=timm/resnet50.a1_in1k", "data.image_size=96")
FROZEN = ("pretrain.rounds=0", "finetune.rounds=0")


def record_probs() -> dict[str, tuple[Any, int]]:
    """Return a dict that gets, by path, the probabilities and the label that an image is scored by.

    cleanlab then ranks the same probabilities, and no second pass over the images is needed.
    """
    recorded: dict[str, tuple[Any, int]] = {}
    latest: list[torch.Tensor] = []

    def record_logits(
        score: Any, first: Any, logits: torch.Tensor, *rest: Any, **named: Any
    ) -> Any:
        latest[:] = [logits.softmax(dim=1)]
        return score(first, logits, *rest, **named)

    def record_probe_logits(score: Any, probe: Any, *rest: Any, **named: Any) -> Any:
        latest[:] = [probe.logits.softmax(dim=1)]
        return score(probe, *rest, **named)

    def record_paths(suspects_of: Any, scores: Any, paths: Any, labels: Any, *rest: Any) -> Any:
        recorded.update(zip(paths, zip(latest[0].numpy(), labels, strict=True), strict=True))
        return suspects_of(scores, paths, labels, *rest)

    for name, wrapper in (
        ("score_labels", record_logits),
        ("score_labels_by_probe", record_probe_logits),
        ("suspects_of", record_paths),
    ):
        intercept("client_app.tasks.close", name, wrapper)
    return recorded


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="holds train/ and test/")
    parser.add_argument("--labels", type=Path, required=True, help="path,label,true_label; gzip")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--method", default="fedltf_plus")
    arguments = parser.parse_args()
    os.environ["FEDLTF_CACHE"] = str(arguments.out / "cache")  # So that decoding is timed too.
    recorded = record_probs()
    summary, folder = fedltf.run(
        *("data=table", f"data.path={arguments.images}", f"data.labels={arguments.labels}"),
        *(f"data.test={arguments.images / 'test'}", "partition.sites=20", *BACKBONE, *FROZEN),
        *(f"method={arguments.method}", "device=cpu", f"output_dir={arguments.out / 'run'}"),
    )
    seconds = time.time() - psutil.Process().create_time()

    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    with gzip.open(arguments.labels, "rt") as file:
        is_wrong = {row["path"]: row["label"] != row["true_label"] for row in csv.DictReader(file)}
    rows = suspects_in(folder)
    wrong = np.array([is_wrong[row["path"]] for row in rows])
    probs, labels = (np.array([recorded[row["path"]][n] for row in rows]) for n in (0, 1))

    def precision(scores: Any) -> float:
        return float(100 * wrong[np.argsort(scores)[-wrong.sum() :]].mean())

    ours = precision([float(row["score"]) for row in rows])
    print(f"\n{machine()}\n{summary['test_accuracy']}% in {seconds:.0f} s")
    print(f"Wrong among the {wrong.sum()} highest scores: {ours:.1f}%")
    for method in ("self_confidence", "normalized_margin"):
        theirs = precision(-get_label_quality_scores(labels, probs, method=method))
        print(f"  cleanlab, {method}: {theirs:.1f}%")
    for name, flagged in {
        arguments.method: np.array([row["flagged"] == "true" for row in rows]),
        "cleanlab": find_label_issues(labels, probs, n_jobs=1),
    }.items():
        print(f"{name} flags {flagged.mean():.1%}, of which {wrong[flagged].mean():.1%} are wrong")
    estimates = [site["estimated_noise_rate"] or 0 for site in summary["sites"]]
    print(f"Estimates from {min(estimates)} to {max(estimates)}; truly {wrong.mean():.3f}")
    return verdict(
        {
            "at least 73%": summary["test_accuracy"] >= 73,
            f"at most {20 * TIME_ALLOWANCE} minutes": seconds <= 1200 * TIME_ALLOWANCE,
            "at least 80% of the highest scores are wrong": ours >= 80,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
