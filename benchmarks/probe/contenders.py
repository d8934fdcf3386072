"""Run a case in a checkout of FedLTF, or with scikit-learn on the features that it cached."""

import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import RidgeClassifierCV
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import suspects_in
from benchmarks.probe.cases import Case
from benchmarks.user_data.ours import RESNET

Result = dict[str, Any]


class Checkout:
    """Keeps one process, so that the libraries are imported once. `cache` is shared by all."""

    def __init__(self, path: Path, cache: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py"), path],
            env=os.environ | {"PYTHONPATH": str(path), "FEDLTF_CACHE": str(cache)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def train(self, case: Case, folder: Path, *overrides: str) -> Result:
        """Return the run's summary, and the figures of its suspects. `folder` is scratch."""
        assert self._process.stdin
        assert self._process.stdout
        shutil.rmtree(folder, ignore_errors=True)
        table, run = case.write(folder / "images"), folder / "run"
        job = [str(table), *RESNET, "data.channels=3", *overrides, f"output_dir={run}"]
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not self._process.stdout.readline():
            raise SystemExit(f"The run in {folder} failed.")
        summary, suspects = json.loads((run / "summary.json").read_bytes()), suspects_in(run)
        shutil.rmtree(folder)
        listed = case[np.array([int(Path(each["path"]).stem) for each in suspects])]
        scores = np.array([float(each["score"]) for each in suspects])
        figures = suspect_figures(scores, listed.given != listed.true)
        return {"accuracy": summary["balanced_accuracy"], **figures, "summary": summary}


def suspect_figures(scores: NDArray[np.floating], wrong: NDArray[np.bool_]) -> Result:
    """Judge the scores of shape (images,). The top suspects are as many as the wrong labels."""
    figures = {"flagged": 100 * float((scores > 0.5).mean()), "wrong": float(wrong.mean())}
    if not wrong.any():
        return figures
    return figures | {
        "top": 100 * float(wrong[np.argsort(-scores, kind="stable")[: wrong.sum()]].mean()),
        "found": 100 * float((scores > 0.5)[wrong].mean()),
        "auroc": float(roc_auc_score(wrong, scores)),
    }


def cached_features(case: Case, cache: Path) -> NDArray[np.float32]:
    """Return shape (images, features). A checkout must have trained on these images."""
    (file,) = cache.glob("features/*/*.sqlite")
    digests = [hashlib.sha256(Path(each).read_bytes()).hexdigest()[:24] for each in case.files]
    with closing(sqlite3.connect(file)) as table:
        vectors = dict(table.execute("SELECT digest, vector FROM features"))
    return np.stack([np.frombuffer(vectors[each], np.float32) for each in digests])


def scikit_learn(case: Case, cache: Path) -> Result:
    """Fit a ridge classifier with balanced classes to all the sites' images together."""
    features, tested = cached_features(case, cache).astype(np.float64), case.tested
    ridge = RidgeClassifierCV(np.logspace(-1, 7, 33), class_weight="balanced")
    model = make_pipeline(StandardScaler(), ridge).fit(features[~tested], case.given[~tested])
    predicted = model.predict(features[tested])
    return {"accuracy": 100 * float(balanced_accuracy_score(case.true[tested], predicted))}
