"""How a private run reads a user's files. test_privacy_gate.py holds the sensitivity."""

import numpy as np
import pytest

from fedltf_core.data.dataset import Split, texts
from fedltf_core.data.holdout import held_out_one_by_one
from tests.support.private_runs import PRIVATE
from tests.support.user_data import (
    check,
    make_classes,
    noise,
    pictures,
    problems,
    refusal,
    rows_for,
    save,
    write_table,
)

ONE_SITE = (*PRIVATE, "partition.sites=1")


def counts(found):
    return found["sites"][0]["per_class"]


def test_a_stray_class_is_skipped_and_another_spelling_is_the_named_class(tmp_path):
    make_classes(tmp_path / "train", 3, names=("BAG", "boot", "shoe"))
    make_classes(tmp_path / "test", 2, start=3)
    save(tmp_path / "train/_unlabelled/a.png", pictures("bag")[9])
    save(tmp_path / "loose.png", pictures("bag")[10])

    found = check(*ONE_SITE, "data=folder", f"data.path={tmp_path}")

    assert counts(found) == {"bag": 3, "boot": 3, "trouser": 0}
    assert (found["sites"][0]["unlabelled"], found["test"]["images"]) == (1, 6)
    assert "data.classes lacks" in problems(found)["train/shoe/scan0.png"]
    assert "no class folder" in problems(found)["loose.png"]
    assert "3 images are skipped, since data.classes lacks their labels: shoe." in found["warnings"]


def test_no_image_sets_the_white_level_and_the_user_is_told(tmp_path):
    save(make_classes(tmp_path, 3) / "bag/deep.png", noise((8, 8), dtype=np.uint16, most=4095))

    found = check(*ONE_SITE, "data=folder", f"data.path={tmp_path}")

    assert found["preprocessing"]["white_level"] is None
    assert any("data.white_level=4095" in each for each in found["warnings"])


def test_a_table_is_told_of_a_group_on_both_sides_and_of_one_that_has_most_images(tmp_path):
    rows = [{**row, "group": row["path"][-5]} for row in rows_for(make_classes(tmp_path, 4))]
    rows[0]["split"], rows[1]["split"] = "test", "unheard of"
    table = write_table(tmp_path / "labels.csv", rows)

    found = check(*ONE_SITE, "data=table", f"data.labels={table}")

    assert counts(found) == {"bag": 2, "boot": 4, "trouser": 4}
    assert "count as one" not in " ".join(found["warnings"])
    assert "1 groups have both training and test images" in " ".join(found["warnings"])
    write_table(table, [row | {"group": "anonymous"} for row in rows])
    found = check(*ONE_SITE, "data=table", f"data.labels={table}")
    assert "has 10 of the 10 images" in " ".join(found["warnings"])


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("label=bag,boot,trouser", lambda y: {c: int(c == y) for c in ("bag", "boot", "trouser")}),
        ("annotator=ann,bob,cy", lambda y: {"ann": "boot", "bob": y, "cy": y.upper()}),
        ("label=kind", lambda y: {"kind": y}),
    ],
)
def test_a_tables_columns_are_named_and_never_guessed(tmp_path, columns, cells):
    rows = [{"path": r["path"], **cells(r["label"])} for r in rows_for(make_classes(tmp_path, 3))]
    data = (*ONE_SITE, "data=table", f"data.labels={write_table(tmp_path / 'labels.csv', rows)}")

    assert "Set data.columns.label to one of path, " in refusal("check", *data)
    assert counts(check(*data, f"data.columns.{columns}")) == {"bag": 3, "boot": 3, "trouser": 3}


def test_each_image_draws_its_own_lot_for_the_holdout():
    digests = texts([str(number // 2) for number in range(4000)])
    split = Split(np.zeros((4000, 1, 1, 1), np.uint8), np.zeros(4000, int), digests=digests)

    held = held_out_one_by_one(split, 0.1, seed=0)

    assert held.mean() == pytest.approx(0.1, abs=0.02)
    assert (held[::2] == held[1::2]).all()
    assert (held_out_one_by_one(split.take(np.arange(1, 300)), 0.1, seed=0) == held[1:300]).all()


def test_a_link_to_a_folder_makes_no_second_image_of_its_files(tmp_path):
    save(make_classes(tmp_path, 3) / "bag/2024/new.png", pictures("bag")[9])
    (tmp_path / "bag/latest").symlink_to("2024")
    assert counts(check(*ONE_SITE, "data=folder", f"data.path={tmp_path}"))["bag"] == 4


def test_a_test_file_does_not_decide_whether_a_val_file_is_trained_on(tmp_path):
    rows = "".join(f"{kind}/scan{n}.png,{kind},train\n" for kind in ("bag", "boot") for n in (0, 1))
    table, found = make_classes(tmp_path, 3) / "labels.csv", []
    for more in ("", "boot/scan2.png,boot,test\n"):
        table.write_text(f"path,label,split\n{rows}bag/scan0.png,bag,val\n{more}")
        found.append(counts(check(*ONE_SITE, "data=table", f"data.labels={table}")))
    assert found == [{"bag": 1, "boot": 2, "trouser": 0}] * 2
