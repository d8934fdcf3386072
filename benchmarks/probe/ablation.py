"""Take one part out of the probe at a time, on the features that `benchmarks.probe` has cached.

The sites are in memory here, and know the named groups but no look-alikes.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.metrics import balanced_accuracy_score

from benchmarks.probe.cases import CASES, COMPARED, Case, Draw
from benchmarks.probe.contenders import Result, cached_features, suspect_figures
from fedltf_core.probe import fit, noise_range, suspects
from fedltf_core.probe.folds import deal_folds, group_lots
from fedltf_core.probe.labels import Reviewed, SiteLabels
from fedltf_core.probe.site import ProbeSite, Question, Sums

_CLEAN = ("cifar", "pacs", "4x25", "10x40")
# Each column's figure, and the cases that it is a mean over.
COLUMNS = {
    "Balanced accuracy": ("accuracy", tuple(COMPARED)),
    "Wrong among the top suspects": ("top", tuple(COMPARED)),
    "Clean labels flagged": ("flagged", _CLEAN),
    "AUROC for whole tiles": ("auroc", ("whole-tiles-wrong",)),
    "Confounded cells": ("accuracy", ("confounded",)),
    "Score on shuffled labels": ("reported", ("shuffled",)),
}

Patch = AbstractContextManager[Any]
IN_THE_FIT: dict[str, Patch] = {
    "nothing": nullcontext(),
    "standardising": patch.object(fit, "Options", partial(fit.Options, standardise=False)),
    "the penalty on the logits": patch.multiple(fit, _LOGIT_PENALTY=0, _SHORTCUT_LOGIT_PENALTY=0),
    "the test against chance": patch.object(fit, "_BEATS_CHANCE", -1000),
    "a group's other labels": patch.object(
        SiteLabels, "group_evidence", lambda _, groups, classes: torch.zeros(len(groups), classes)
    ),
}
IN_THE_SCORES: dict[str, Patch] = {
    "a group's mean logits": patch.object(SiteLabels, "pooled", lambda _, logits: (logits, 1.0)),
    "doubt of T's pattern": patch.object(
        suspects, "_believed_pattern", lambda e, *_: e.transition_matrix
    ),
    "caution on thin evidence": patch.object(noise_range, "CAUTION_STOPS_AT", 1.0),
}


def fitted(case: Case, cache: Path) -> tuple[list[ProbeSite], Result]:
    """Return the sites with their estimates, and the test accuracy or else the own score."""
    features, classes = torch.tensor(cached_features(case, cache)), np.unique(case.true)
    sites = []
    for name in np.unique(case.sites):
        own = case[rows := ~case.tested & (case.sites == name)]
        given = torch.tensor(np.searchsorted(classes, own.given))
        units = np.where(own.groups == "", own.files, own.groups)
        groups = torch.tensor(np.unique(units, return_inverse=True)[1])
        labels = SiteLabels(given, given[:, None], Reviewed.none_of(given), groups, groups)
        folds = deal_folds(labels, group_lots(groups, units.tolist()), trained=len(given))
        sites.append(
            ProbeSite(features[torch.tensor(rows)], labels, folds, len(given), len(classes))
        )

    def ask(name: str, question: Question | None, shapes: Any) -> Sums:
        answers = [site.answer(name, question) for site in sites]
        return {key: torch.stack([each[key] for each in answers]).sum(dim=0) for key in shapes}

    options = fit.Options(features.shape[1], len(classes), len(sites), balance="auto")
    layer = fit.fit_probe(ask, options).layer()
    if not case.tested.any():
        given = torch.cat([site.labels.given for site in sites])
        logits = torch.cat([s.estimate.logits + s.estimate.log_prior for s in sites if s.estimate])
        return sites, {"reported": 100 * balanced_accuracy_score(given, logits.argmax(dim=1))}
    predicted = (features[torch.tensor(case.tested)] @ layer["weight"].T + layer["bias"]).argmax(
        dim=1
    )
    return sites, {
        "accuracy": 100 * balanced_accuracy_score(case.true[case.tested], classes[predicted])
    }


def judged(case: Case, sites: list[ProbeSite]) -> Result:
    own = case[~case.tested]
    wrong = (own.given != own.true)[np.argsort(own.sites, kind="stable")]
    scores = [suspects.score_labels(s.estimate, s.labels).scores for s in sites if s.estimate]
    return suspect_figures(torch.cat(scores).numpy(), wrong)


def report(part: str, results: list[tuple[str, Result]]) -> None:
    def mean(figure: str, names: Any) -> float:
        return fmean(each[figure] for name, each in results if name in names and figure in each)

    figures = (f"{title} {mean(*column):.2f}" for title, column in COLUMNS.items())
    print(f"Without {part}: {'; '.join(figures)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="as for benchmarks.probe")
    parser.add_argument("--out", type=Path, required=True, help="its folder of results")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(100, 104))
    arguments = parser.parse_args()
    names = dict.fromkeys(name for _, cases in COLUMNS.values() for name in cases)
    cases = [(n, CASES[n](Draw(arguments.data, seed))) for n in names for seed in arguments.seeds]
    for part, without in IN_THE_FIT.items():
        with without:
            fits = [(name, case, *fitted(case, arguments.out / "cache")) for name, case in cases]
            later = IN_THE_SCORES if part == "nothing" else {}
            for name, also_without in ({part: IN_THE_FIT["nothing"]} | later).items():
                with also_without:
                    report(
                        name, [(n, found | judged(case, sites)) for n, case, sites, found in fits]
                    )


if __name__ == "__main__":
    main()
