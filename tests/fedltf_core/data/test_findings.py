"""Several findings in an image, as people's tables have them."""

import json

import pytest

from fedltf_core.data.sources import load_dataset
from fedltf_core.settings.resolve import NO_RUN_FOLDER, resolve_settings
from tests.support.findings import FINDINGS, joined, make_findings
from tests.support.user_data import check, make_classes, refusal, rows_for, write_table


@pytest.fixture
def images(tmp_path):
    return list(zip(*make_findings(tmp_path, 30), strict=True))


def read(table, *overrides):
    typed = ["data=table", f"data.labels={table}", "data.look_alikes=false", *overrides]
    settings = resolve_settings([*typed, NO_RUN_FOLDER], base_dir=table.parent)
    dataset = load_dataset(settings.data)
    return list(map(dataset.target.text, dataset.train.labels.tolist())), dataset.remarks.notes


def names(marks):
    return [name for name, mark in zip(FINDINGS, marks, strict=True) if mark]


def task(path, marks):
    choices = {"from_name": "findings", "value": {"choices": names(marks) or ["No Finding"]}}
    return {"data": {"image": path}, "annotations": [{"result": [choices]}]}


FORMS = {
    "bars": lambda path, marks: {"path": path, "label": joined(marks)},
    "lists": lambda path, marks: {"path": path, "label": str(names(marks))},
    "columns": lambda path, marks: {"file": path, **dict(zip(FINDINGS, 1.0 * marks, strict=True))},
    "letters": lambda path, x: {
        "file": path,
        **{n: "NY"[int(x[at])] for at, n in enumerate(FINDINGS)},
    },
    "numpy": lambda path, marks: {"path": path, "label": str(names(marks)).replace(",", "")},
    "json": lambda path, marks: {"path": path, "tags": names(marks)},
    "label studio": task,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_findings(images, tmp_path, form):
    rows, table = [FORMS[form](*each) for each in images], tmp_path / "labels.json"
    if form in ("json", "label studio"):
        table.write_text(json.dumps(rows))
    else:
        table = write_table(tmp_path / "labels.csv", rows)

    assert read(table)[0] == [joined(marks) for _, marks in images]


def test_another_separator_is_asked_about_and_its_offer_works(images, tmp_path):
    rows = [{"path": path, "label": joined(marks).replace("|", "; ")} for path, marks in images]
    table = write_table(tmp_path / "labels.csv", rows)

    assert "data.separator=semicolon" in refusal("check", table)
    labels, notes = read(table, "data.separator=semicolon")
    assert labels == [joined(marks) for _, marks in images]
    assert any("'No Finding' is no class of its own" in note for note in notes)


@pytest.mark.parametrize(
    ("absent", "first", "said"),
    [
        ("null", "bag=1", "blank is taken for not assessed"),
        ("blank", "bag=1|boot=0", "blank is taken for absent"),
        ("blank,-1", "bag", "-1 is taken for absent"),
    ],
)
def test_blank_and_minus_one_are_not_assessed_unless_the_user_says(
    images, tmp_path, absent, first, said
):
    rows = [FORMS["columns"](*each) for each in images]
    rows[0] |= {"bag": 1, "boot": "", "trouser": -1}

    labels, notes = read(write_table(tmp_path / "labels.csv", rows), f"data.absent={absent}")

    assert labels[0] == first
    assert any(said in note for note in notes)


@pytest.mark.parametrize("form", ["bars", "columns"])
def test_what_a_site_does_not_record_is_never_absent_there(images, tmp_path, form):
    rows = []
    for number, (path, marks) in enumerate(images):
        is_north = number % 2 == 0
        row = FORMS[form](path, marks * [True, True, is_north]) | {"site": "ns"[number % 2]}
        rows.append(row if is_north or form == "bars" else row | {"trouser": ""})

    labels, notes = read(write_table(tmp_path / "labels.csv", rows), "data.absent=blank")

    assert labels[::2] == [joined(marks) for _, marks in images[::2]]
    assert labels[1::2] == [
        f"bag={x[0]:d}|boot={x[1]:d}" for _, x in ((p, m.tolist()) for p, m in images[1::2])
    ]
    assert "Never recorded at s, and so not assessed: trouser." in notes


def test_rows_of_one_image_are_joined_and_raters_vote_on_each_finding(images, tmp_path):
    (first, _), *others = images
    rest = [{"path": path, "label": joined(marks), "annotator": "a"} for path, marks in others]
    votes = zip(("bag|boot", "bag", "bag|trouser|boot"), "abc", strict=True)
    rows = [*({"path": first, "label": label, "annotator": by} for label, by in votes), *rest]
    table = write_table(tmp_path / "labels.csv", rows)

    assert read(table)[0][0] == "bag|boot"
    assert read(table, "data.columns.annotator=none")[0][0] == "bag|boot|trouser"


@pytest.mark.parametrize(
    ("cell", "offer"),
    [
        (lambda marks, at: "x" * int(marks[at]), "data.absent=blank"),
        (lambda marks, at: 2 * int(marks[at]) - 1, "data.absent=-1"),
        (lambda marks, at: int(marks[0]), "data.columns.annotator"),
    ],
)
def test_columns_that_may_mean_something_else_stop_the_run(images, tmp_path, cell, offer):
    rows = [{"file": p, **{x: cell(m, at) for at, x in enumerate(FINDINGS)}} for p, m in images]

    assert offer in refusal("check", write_table(tmp_path / "labels.csv", rows))


def test_one_slip_among_many_classes_does_not_make_them_findings(tmp_path):
    rows = rows_for(make_classes(tmp_path, 40))
    rows[0]["label"] = "bag|boot"

    assert "If they are slips" in refusal("check", write_table(tmp_path / "labels.csv", rows))


def test_too_many_findings_are_refused(images, tmp_path):
    rows = [{"path": path, "label": f"a{n}|b{n}"} for n, (path, _) in enumerate(images)]

    said = refusal("check", write_table(tmp_path / "labels.csv", rows), "data.findings=true")

    assert "60 findings, and the limit is 39" in said


def test_grades_go_by_their_numbers_or_by_the_list(tmp_path):
    numbers = make_classes(tmp_path / "numbers", 4, names=("10", "8", "9"))
    words = make_classes(tmp_path / "words", 4, names=("mild", "none", "severe"))

    assert any("add data.ordered=true" in note for note in check(numbers)["notes"])
    assert check(numbers, "data.ordered=true")["classes"] == ["8", "9", "10"]
    assert "List them in data.classes" in refusal("check", words, "data.ordered=true")
    assert check(words, "data.ordered=true", "data.classes=none,mild,severe")["predicts"] == "grade"


def test_a_rater_may_have_a_row_for_each_finding(images, tmp_path):
    rows = [
        {"path": path, "label": name, "annotator": rater}
        for path, marks in images
        for rater in "abc"
        for name in names(marks) or ["No Finding"]
    ]

    labels, _ = read(write_table(tmp_path / "labels.csv", rows), "data.findings=true")

    assert labels == [joined(marks) for _, marks in images]


@pytest.mark.parametrize("written", [lambda x: str(x.tolist()), str], ids=["json", "numpy"])
def test_findings_may_be_listed_by_number(images, tmp_path, written):
    rows = [{"path": path, "label": written(marks.nonzero()[0])} for path, marks in images]

    labels, _ = read(write_table(tmp_path / "labels.csv", rows))

    assert labels == ["|".join(map(str, x.nonzero()[0])) or "No Finding" for _, x in images]


def test_a_box_beside_the_class_is_no_list_of_findings(tmp_path):
    rows = rows_for(make_classes(tmp_path, 6))
    rows = [
        {"file": x["path"], "kind": x["label"], "box": [n, 2, 8, 9]} for n, x in enumerate(rows)
    ]

    assert check(write_table(tmp_path / "labels.csv", rows))["classes"] == list(FINDINGS)


@pytest.mark.parametrize(
    ("rows_of", "offer"),
    [
        (lambda n, row: {"kind": row["label"], "tags": ("dark|blurry", "dark", "")[n % 3]}, "kind"),
        (lambda n, row: {x: int(x == row["label"] or not n) for x in FINDINGS}, "a slip"),
    ],
)
def test_classes_are_not_taken_for_findings_without_a_question(tmp_path, rows_of, offer):
    rows = rows_for(make_classes(tmp_path, 40))
    rows = [{"file": row["path"], **rows_of(number, row)} for number, row in enumerate(rows)]

    assert offer in " ".join(refusal("check", write_table(tmp_path / "labels.csv", rows)).split())
