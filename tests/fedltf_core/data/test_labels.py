"""What is a class, and what only looks like one."""

import pytest

from fedltf_core.data.user_data.contents import masks_among
from fedltf_core.data.user_data.findings import several_labels
from fedltf_core.data.user_data.labels import class_list, mark_warnings
from fedltf_core.errors import DataError
from fedltf_core.settings.groups import DataSettings
from tests.support.tables import csv_of, labels_of, listing_of, touch
from tests.support.user_data import check, make_classes, rows_for, write_table


def settings(**values):
    return DataSettings(**{"type": "table", **values})


def classes_of(labels, **values):
    data = settings(**values)
    return class_list(dict.fromkeys(labels, 1), (), data, fixed=data.classes).names


def test_marks_mean_no_label_unless_they_are_named_as_classes(tmp_path):
    touch(tmp_path, "a/1.png", "b/2.png", "Unlabeled/3.png", "a/no_label/4.png", "misc/5.png")
    content = csv_of("path,label", *enumerate(["a", "#N/A", "unlabelled", "NA", "-1.0"], start=1))

    def labels(*content, **values):
        found = labels_of(listing_of(tmp_path, *content, **values))
        return [found[path] for path in sorted(found, key=lambda path: path[-5])]

    assert labels() == ["a", "b", "", "", "misc"]
    assert labels(unlabelled="misc") == ["a", "b", "", "", ""]
    assert labels(classes="a,b,misc,unlabeled") == ["a", "b", "Unlabeled", "", "misc"]
    assert labels(content) == ["a", "", "", "NA", "-1.0"]
    assert labels(content, unlabelled="-1", classes="a,#N/A,NA") == ["a", "#N/A", "", "NA", ""]


@pytest.mark.parametrize(
    ("classes", "warned"),
    [("-1 0 1", True), ("-1 cat dog", True), ("-1 1", False), ("-2 -1 0 1", False), ("0 1", False)],
)
def test_minus_one_gets_a_warning_beside_labels_from_zero_up(classes, warned):
    warnings = mark_warnings(classes.split(), settings())
    assert [each.endswith("data.unlabelled=-1.") for each in warnings] == [True] * warned
    assert mark_warnings(classes.split(), settings(classes=classes.split())) == []


def test_spellings_are_one_class_unless_they_are_named_apart():
    labels = ["1.0", "1", "1.5", "sea  lion", "sea\u00a0lion\u200b", "sea lion", "A", "a"]
    assert classes_of(labels) == ("1", "1.5", "A", "sea lion")
    assert classes_of(labels, classes="a,A,1,1.5,sea lion") == ("a", "A", "1", "1.5", "sea lion")
    with pytest.raises(DataError, match="lacks: Ab"):
        classes_of(["ab", "AB", "Ab"], classes="ab,AB")


def test_classes_that_differ_by_case_keep_their_own_images(tmp_path):
    make_classes(tmp_path, 4)
    names = {"bag": "a", "boot": "A", "trouser": "A"}
    rows = [{**row, "label": names[row["label"]]} for row in rows_for(tmp_path)]
    labels = write_table(tmp_path / "labels.csv", rows)

    found = check("data=table", f"data.labels={labels}", "data.classes=A,a")

    assert found["sites"][0]["per_class"] == {"A": 8, "a": 4}


@pytest.mark.parametrize(
    ("labels", "several"),
    [
        (["Mass", "No Finding", "Mass|Edema"], ["Mass|Edema"]),
        (["cat", "dog", "cat, dog", "dog;cat"], ["cat, dog", "dog;cat"]),
        (["0", "16", "16 0"], ["16 0"]),
        (["sea", "lion", "sea lion"], []),
        (["scab", "rust", "rot", "scab rust", "rot rust"], ["rot rust", "scab rust"]),
        (
            ['["oak", "elm"]', '{"choices": ["a", "b"]}'],
            ['["oak", "elm"]', '{"choices": ["a", "b"]}'],
        ),
        (["dog", "hot dog", "maillot", "maillot, tank suit", "bird|owl", "bird|jay", "C++"], []),
        (["red ball", "red cube", "red cone", "blue ball", "blue cube", "blue cone"], []),
    ],
)
def test_several_labels_in_a_cell_are_told_from_long_names(labels, several):
    assert sorted(several_labels(labels)) == several


def test_several_labels_in_a_cell_are_findings_unless_they_are_named_as_a_class(tmp_path):
    rows = rows_for(make_classes(tmp_path, 4, kinds=("bag", "boot")))
    rows[0]["label"] = "bag|boot"
    data = ("data=table", f"data.labels={write_table(tmp_path / 'labels.csv', rows)}")

    assert check(*data, "partition.sites=1")["sites"][0]["per_class"] == {"bag": 4, "boot": 5}
    assert check(*data, "data.classes=bag,boot,bag|boot")["sites"][0]["per_class"]["bag|boot"] == 1


def test_masks_are_those_that_have_their_scan(tmp_path):
    masks = ["a/1_mask.png", "a/1_mask_2.png", "b/masks/2.png", "c/Mask/3_seg.tif"]
    scans = ["a/1.jpg", "b/images/2.png", "c/3.png", "a/9_mask.png"]
    classes = ["train/mask/5.png", "train/no_mask/5.png", "with/6_mask.png", "without/6.png"]
    assert masks_among(tmp_path, [*masks, *scans, *classes]) == set(masks)
