"""Classes, grades and findings: their labels, decisions and figures."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from fedltf_core.targets import MOST_FINDINGS, Findings, Grades, Target

FINDINGS, GRADES = Findings(("Edema", "no mask", "Mass")), Grades(tuple("0123"))


@given(st.lists(st.integers(-1, 1), min_size=1, max_size=MOST_FINDINGS))
def test_any_findings_survive_their_label_and_their_text(answers):
    target = Findings(tuple(f"no {number}" for number in range(len(answers))))

    (label,) = target.labels_of(torch.tensor([answers])).tolist()

    assert target.by_question([label]).tolist() == [answers]
    assert target.number(target.text(label)) == label
    assert (label < 0) == (max(answers) < 0)


@pytest.mark.parametrize(
    ("text", "answers"),
    [
        (" mass | EDEMA", [1, 0, 1]),
        ("no_finding", [0, 0, 0]),
        ("no mask", [0, 1, 0]),
        ("Mass=0|Edema=1", [1, -1, 0]),
        ("", [-1, -1, -1]),
    ],
)
def test_findings_are_read_as_people_write_them(text, answers):
    assert FINDINGS.by_question([FINDINGS.number(text)]).tolist() == [answers]
    assert FINDINGS.number("Edema|Hernia") is None


def test_a_review_of_one_finding_leaves_the_others():
    review, label = (FINDINGS.number(text) for text in ("Mass=1", "Edema=1|Mass=0"))

    assert FINDINGS.text(*FINDINGS.merged([review], [label])) == "Edema=1|Mass=1"


def test_a_findings_figures_are_scikit_learns_on_what_was_assessed():
    draws = torch.Generator().manual_seed(0)
    answers = torch.randint(-1, 2, (3000, 3), generator=draws)
    logits = torch.randn(3000, 3, generator=draws) + 1.5 * answers

    curves = FINDINGS.curves(logits, FINDINGS.labels_of(answers))

    for number, (truth, scores) in enumerate(zip(answers.T, logits.T, strict=True)):
        pair = truth[truth >= 0], scores[truth >= 0].sigmoid()
        precision, recall, _ = metrics.precision_recall_curve(*pair)
        f1 = metrics.f1_score(pair[0], pair[1] >= curves.best_threshold(number))
        assert curves.auroc(number) == pytest.approx(metrics.roc_auc_score(*pair), abs=0.002)
        area = metrics.average_precision_score(*pair)
        assert curves.average_precision(number) == pytest.approx(area, abs=0.01)
        assert f1 == pytest.approx(np.nanmax(2 / (1 / precision + 1 / recall.clip(1e-9))), abs=0.01)


def test_each_finding_has_its_own_threshold_unless_a_sensitivity_names_another():
    target, logits = Findings(FINDINGS.classes, (0.2, 0.8, 0.5)), torch.zeros(1, 3) + 0.1

    label, alarm = target.with_alarms(logits, torch.tensor([torch.nan, 0.3, 0.9]))

    assert target.text(int(target.decide(logits))) == "Edema|Mass"
    assert (target.text(int(label)), bool(alarm)) == ("Edema|no mask", True)


def test_the_figures_of_grades_are_scikit_learns():
    draws = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (2000,), generator=draws)
    logits = torch.randn(2000, 4, generator=draws) - (labels[:, None] - torch.arange(4)).abs()
    predicted = GRADES.decide(logits)

    counts, curves = GRADES.counts(predicted, labels), GRADES.curves(logits, labels)

    kappa = metrics.cohen_kappa_score(labels, predicted, weights="quadratic")
    assert counts.kappa == pytest.approx(kappa, abs=1e-4)
    assert counts.mean_error == pytest.approx(metrics.mean_absolute_error(labels, predicted))
    area = metrics.roc_auc_score(labels >= 2, logits.softmax(dim=1)[:, 2:].sum(dim=1))
    assert (curves.auroc(0), curves.auroc(2)) == (None, pytest.approx(area, abs=0.002))
    assert Target(GRADES.classes).counts(predicted, labels).kappa is None


@pytest.mark.parametrize(("threshold", "grade"), [(0.45, 3), (0.55, 0)])
def test_a_grades_threshold_is_on_that_grade_or_worse(threshold, grade):
    logits = torch.tensor([[0.31, 0.19, 0.2, 0.3], [0.26, 0.24, 0.1, 0.4]]).log()

    labels, _ = GRADES.with_alarms(
        logits, torch.tensor([torch.nan, torch.nan, threshold, torch.nan])
    )

    assert labels.tolist() == [grade, grade]
