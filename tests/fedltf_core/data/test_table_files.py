"""Finding the images that a table names, and the tables that a folder holds."""

import pytest

from fedltf_core.errors import DataError
from tests.support.tables import csv_of, labels_of, listing_of, touch
from tests.support.user_data import check, make_classes, refusal, rows_for, write_table

FILES = (
    *("part1/deep/a1.jpg", "part2/B2.PNG", "part1/1.2.840.7.png", "part2/007.png"),
    *("media/upload/3/0badf00d-leaf.jpg", "originals/my leaf (2).jpg", "masks/top.png", "top.png"),
    *("cat/same.png", "dog/same.png", "dog/only.png"),
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finder")
    return touch(touch(folder, "elsewhere/top.png") / "data", *FILES)


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("a1", "part1/deep/a1.jpg"),
        ("deep/a1.jpg", "part1/deep/a1.jpg"),
        ("b2.png", "part2/B2.PNG"),
        ("1.2.840.7", "part1/1.2.840.7.png"),
        ("7", "part2/007.png"),
        ("top", "top.png"),
        ("cat/same", "cat/same.png"),
        ("data/cat/same.png", "cat/same.png"),
        ("../data/cat/same.png", "cat/same.png"),
        ("C:\\Users\\ann\\dog\\same.png", "dog/same.png"),
        ("/data/upload/3/0badf00d-leaf.jpg", "media/upload/3/0badf00d-leaf.jpg"),
        ("/data/upload/9/12345678-my_leaf_2.jpg", "originals/my leaf (2).jpg"),
        ("/data/local-files/?d=photos/dog/same.png", "dog/same.png"),
        ("https://example.invalid/x/my%20leaf%20(2).jpg?key=1", "originals/my leaf (2).jpg"),
    ],
)
def test_a_cell_finds_the_one_file_that_fits(root, written, path):
    assert labels_of(listing_of(root, f"path,label\n{written},a")) == {path: "a"}


@pytest.mark.parametrize(
    ("written", "why"),
    [
        ("same", "several files fit: cat/same.png, dog/same.png"),
        ("cat/only.png", "no such file"),
        ("../elsewhere/top.png", "outside data.path"),
        ("s3://bucket/lost.png", "never fetched"),
        ("train/top.png,a\ntest/top.png", "fits another row"),
    ],
)
def test_no_file_is_guessed(root, written, why):
    listing = listing_of(root, f"path,label\n{written},a")
    assert listing.entries == []
    assert why in listing.problems[0].problem


def splits_of(listing):
    return sorted((entry.split, entry.path, entry.label) for entry in listing.entries)


@pytest.mark.parametrize(
    "tables",
    [
        {"train/_classes.csv": "file,label\n1.png,a", "test/_classes.csv": "file,label\n1.png,b"},
        {
            "trainLabels.csv": "id,label\n1,a",
            "test.csv": "id,label\n1,b",
            "sample_submission.csv": "id,label\n1,z",
            "README.txt": "See 1.png",
        },
        {"labels.csv": "id,label,split\n1,a,train\n1,b,test", "cameras.json": '{"iso": 100}'},
    ],
    ids=["in each split", "beside them", "one for both"],
)
def test_a_folder_without_classes_is_read_by_its_tables(tmp_path, tables):
    touch(tmp_path, "train/1.png", "test/1.png")
    for name, content in tables.items():
        (tmp_path / name).write_text(content)

    assert splits_of(listing_of(tmp_path)) == [
        ("test", "test/1.png", "b"),
        ("train", "train/1.png", "a"),
    ]


def test_tables_that_disagree_or_cannot_be_used_are_named(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    (tmp_path / "train.csv").write_text("id,label\n8,a")
    with pytest.raises(DataError, match=r"no class folders.* No column of .*train.csv names an"):
        listing_of(tmp_path)
    (tmp_path / "train.csv").unlink()
    for name in ("a", "b"):
        (tmp_path / f"{name}.csv").write_text("id,label\n1,oak\n2,elm")
    assert labels_of(listing_of(tmp_path)) == {"1.png": "oak", "2.png": "elm"}
    (tmp_path / "b.csv").write_text("id,label\n1,elm\n2,elm")
    with pytest.raises(DataError, match=r"several label tables: a.csv, b.csv"):
        listing_of(tmp_path)


def test_a_table_beside_class_folders_is_asked_about(tmp_path):
    touch(tmp_path, "cat/1.png", "dog/2.png")
    (tmp_path / "fixed.csv").write_text(csv_of("file,kind", (1, "dog"), (2, "cat")))

    listing = listing_of(tmp_path)

    assert labels_of(listing) == {"cat/1.png": "cat", "dog/2.png": "dog"}
    assert listing.doubts[0].readings == [
        {"data": "table", "data.labels": str(tmp_path / "fixed.csv")},
        {"data.exclude": "./fixed.csv"},
    ]


def test_the_test_set_can_be_a_table_whose_ids_recur_in_training(tmp_path):
    for name, count, start in (("train", 8, 0), ("test", 2, 20)):
        folder, rows = make_classes(tmp_path / f"{name}_images", count, start), []
        for number, row in enumerate(rows_for(folder)):
            (folder / row["path"]).rename(folder / f"{number}.png")
            rows.append({"code": number, "kind": row["label"]})
        write_table(tmp_path / f"{name}.csv", rows)
    data = ("data=table", f"data.labels={tmp_path / 'train.csv'}", "partition.sites=1")

    for root in (tmp_path, tmp_path / "train_images"):
        found = check(*data, f"data.path={root}", f"data.test={tmp_path / 'test.csv'}")
        assert (found["sites"][0]["images"], found["problems"]) == (24, [])
        assert found["test"]["per_class"] == {"bag": 2, "boot": 2, "trouser": 2}

    (tmp_path / "test.csv").write_text("code,label\n0,0\n3,1")
    assert "shares no class" in refusal("check", *data, f"data.test={tmp_path / 'test.csv'}")
