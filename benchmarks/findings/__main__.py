"""Run `fedltf train` on several findings and on grades, beside scikit-learn and cleanlab.

It needs the extras `pretrained` and `benchmarks`. Each result is kept in --out.
"""

import argparse
import csv
import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from cleanlab.multilabel_classification.rank import get_label_quality_scores_per_class
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.preprocessing import StandardScaler

import fedltf
from benchmarks.findings.mosaics import TRAINED, Marks, Mosaics
from benchmarks.measure import machine, suspects_in, verdict
from benchmarks.probe.contenders import suspect_figures
from benchmarks.user_data.features import FeatureCache
from benchmarks.user_data.image_sets import CLASSES, Cifar
from benchmarks.user_data.ours import RESNET
from fedltf_core.storage.files import write_text

Figures = dict[str, float]

_GRADE_SEEDS = range(10)


def _kept(file: Path, make: Callable[[], Figures]) -> Figures:
    if not file.exists():
        write_text(file, json.dumps(make()))
    return dict(json.loads(file.read_bytes()))


def _trained(table: Path, *overrides: str) -> fedltf.RunResult:
    shutil.rmtree(run := table.with_suffix(".run"), ignore_errors=True)
    return fedltf.train(table, *RESNET, *overrides, f"output_dir={run}", quiet=True)


def ours(mosaics: Mosaics, name: str, marks: Marks, *overrides: str) -> Figures:
    summary, run = _trained(mosaics.table(name, marks), *overrides)
    scores = np.zeros((TRAINED, len(CLASSES)))
    for row in suspects_in(run):
        finding = CLASSES.index(row["suggested_label"].removeprefix("no "))
        scores[int(Path(row["path"]).stem), finding] = float(row["score"])
    given, true = marks[:TRAINED], mosaics.true[:TRAINED]
    return {
        "auroc": summary["mean_auroc"],
        **{
            f"{key} {end}": fmean(each[key][at] for each in summary["per_class"])
            for key in ("missed_labels", "false_labels")
            for at, end in enumerate(("from", "to"))
        },
        "truly missed": float((given[(true == 1) & (given >= 0)] == 0).mean()),
        "truly false": float((true[given == 1] == 0).mean()),
        **{
            f"suspects {k}": x
            for k, x in suspect_figures(scores[given >= 0], (given != true)[given >= 0]).items()
        },
    }


def without_a_test_set(mosaics: Mosaics) -> Figures:
    """Return the AUROC that a run estimates from its own wrong labels."""
    table = mosaics.table("untested", mosaics.given)
    table.write_text("".join(table.read_text().splitlines(keepends=True)[: 1 + TRAINED]))
    return {"auroc": _trained(table).summary["mean_auroc"]}


def rivals(mosaics: Mosaics) -> Figures:
    """Tune a logistic regression for each finding on the pooled images, and rank by cleanlab."""
    names = np.array([file.name for file in mosaics.files])
    features = FeatureCache(mosaics.folder.with_suffix(".npz")).of(mosaics.folder, names)
    features = StandardScaler().fit(features[:TRAINED]).transform(features)
    given, areas, out_of_fold = mosaics.given[:TRAINED], [], []
    for labels, true in zip(given.T, mosaics.true[TRAINED:].T, strict=True):
        grid = {"C": np.logspace(-5, -1, 9)}
        tuned = GridSearchCV(LogisticRegression(max_iter=300), grid, scoring="roc_auc")
        tuned.fit(features[:TRAINED], labels)
        areas.append(roc_auc_score(true, tuned.decision_function(features[TRAINED:])))
        model = tuned.best_estimator_
        out_of_fold.append(
            cross_val_predict(model, features[:TRAINED], labels, method="predict_proba")[:, 1]
        )
    listed = [np.flatnonzero(row).tolist() for row in given]
    quality = get_label_quality_scores_per_class(listed, np.stack(out_of_fold, axis=1))
    top = suspect_figures(1 - quality.ravel(), (given != mosaics.true[:TRAINED]).ravel())["top"]
    return {"auroc": fmean(areas), "suspects top": top}


def findings(data: Path, out: Path, seeds: Sequence[int]) -> dict[str, bool]:
    by_case: dict[str, list[Figures]] = {}
    for seed in seeds:
        mosaics = Mosaics.draw(Cifar(data, [data]), out / f"mosaics-{seed}", seed)
        partly = mosaics.partly_recorded()
        cases: dict[str, Callable[[], Figures]] = {
            "all": partial(ours, mosaics, "all", mosaics.given),
            "partly": partial(ours, mosaics, "partly", partly),
            "as-absent": partial(ours, mosaics, "as-absent", partly.clip(min=0)),
            "clean": partial(ours, mosaics, "clean", mosaics.true),
            "minimum": partial(ours, mosaics, "minimum", mosaics.given, "federation.min_images=5"),
            "untested": partial(without_a_test_set, mosaics),
            "rivals": partial(rivals, mosaics),
        }
        for name, make in cases.items():
            by_case.setdefault(name, []).append(_kept(out / f"{name}-{seed}.json", make))
    means = {
        name: {key: round(fmean(each[key] for each in results), 4) for key in results[0]}
        for name, results in by_case.items()
    }
    print(*(f"{name}: {figures}" for name, figures in means.items()), sep="\n")
    auroc = {name: figures["auroc"] for name, figures in means.items()}
    top, flagged = (
        means["all"]["suspects top"] - means["rivals"]["suspects top"],
        means["clean"]["suspects flagged"],
    )
    return {
        "the mean AUROC is no lower than scikit-learn's": auroc["all"] >= auroc["rivals"],
        "with 6 of 10 findings at a site it is within 0.015": auroc["all"] - auroc["partly"]
        <= 0.015,
        "that is above taking the rest for absent": auroc["partly"] > auroc["as-absent"],
        f"the top suspects are within a point of cleanlab's: {top:+.2f}": top >= -1,
        f"at most 2% of clean labels are flagged: {flagged:.2f}%": flagged <= 2,
    }


def grades(data: Path, out: Path, _: Sequence[int]) -> dict[str, bool]:
    """Move a fifth of the solar cells' grades by one, and test on the true grades of 30%."""
    with (data / "elpv/labels.csv").open(newline="") as stream:
        rows = list(csv.DictReader(stream))
    true, kappas = np.array([int(row["grade"]) for row in rows]), list[Figures]()

    def kappa(table: Path, tested: Marks) -> Figures:
        files, found = [data / "elpv" / rows[row]["path"] for row in tested], {}
        for ordered in ("true", "false"):
            run = _trained(table, f"data.path={data / 'elpv'}", f"data.ordered={ordered}").folder
            predicted = np.array(fedltf.load_model(run).predict(files, answer_all=True), int)
            found[ordered] = float(cohen_kappa_score(true[tested], predicted, weights="quadratic"))
        return found

    for seed in _GRADE_SEEDS:
        draws = np.random.default_rng(seed)
        is_tested, steps = draws.random(len(true)) < 0.3, draws.choice([-1, 1], len(true))
        steps = np.where((true + steps < 0) | (true + steps > 3), -steps, steps)
        given = true + steps * (draws.random(len(true)) < 0.2)
        lines = (
            f"{rows[n]['path']},{given[n]},{rows[n]['site']}\n" for n in np.flatnonzero(~is_tested)
        )
        write_text(table := out / "grades.csv", "path,label,site\n" + "".join(lines))
        kappas.append(
            _kept(out / f"grades-{seed}.json", partial(kappa, table, np.flatnonzero(is_tested)))
        )
    ordered, plain = (fmean(each[key] for each in kappas) for key in ("true", "false"))
    return {f"kappa is no lower with data.ordered: {ordered:.4f}, {plain:.4f}": ordered >= plain}


PARTS = {"findings": findings, "grades": grades}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.findings", description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(3), help="of the findings")
    arguments = parser.parse_args()
    data, out = arguments.data.resolve(), arguments.out.resolve()
    os.environ["FEDLTF_CACHE"] = str(out / "cache")
    print(machine(), flush=True)
    floors = dict[str, bool]()
    for part in arguments.parts:
        floors |= PARTS[part](data, out, arguments.seeds)
    return verdict(floors)


if __name__ == "__main__":
    sys.exit(main())
