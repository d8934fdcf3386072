import json
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

import fedltf
from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from tests.support.runs import settings_for
from tests.support.user_data import (
    QUICK,
    check,
    cli,
    make_classes,
    make_copied_classes,
    noise,
    pictures,
    problems,
    read_csv,
    rows_for,
    save,
    write_table,
)

LEAKS = {"test/bag/a.jpg": ("bag", 3), "test/boot/b.jpg": ("boot", 5)}


def sides(*overrides):
    """Say of each path whether it is held out."""
    settings = settings_for(*overrides)
    dataset = load_dataset(settings.data)
    return {
        path: held
        for share in split_among_sites(dataset, settings).values()
        for path, held in zip(dataset.train.paths[share.rows], share.held_out, strict=True)
    }


def straddling(held, key=lambda path: path.rpartition("-")[0]):
    found = defaultdict(set)
    for path, side in held.items():
        found[key(path)].add(side)
    return [name for name, both in found.items() if len(both) > 1]


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    root = tmp_path_factory.mktemp("leaky")
    make_classes(root / "train")
    make_classes(root / "test", 6, start=20)
    for path, (kind, number) in LEAKS.items():
        save(root / path, Image.fromarray(pictures(kind)[number]).resize((40, 40)))
    save(root / "train/bag/z.jpg", pictures("bag")[7], quality=60)
    return "data=folder", f"data.path={root}"


def test_check_lists_leaks_and_near_duplicates_and_counts_them_in_one_warning(leaky):
    found = check(*leaky)

    assert problems(found) == {
        "test/bag/a.jpg": "leaked: near-duplicate of the training image train/bag/scan3.png",
        "test/boot/b.jpg": "leaked: near-duplicate of the training image train/boot/scan5.png",
        "train/bag/z.jpg": "near-duplicate of train/bag/scan7.png",
    }
    (warning,) = found["warnings"]
    assert "2 of the 20 test images" in warning
    assert "among the training images: 1." in warning
    assert not check(*leaky, "data.near_duplicates=false")["problems"]


def test_the_test_set_marks_its_leaked_images_only_if_it_has_any(leaky, tmp_path):
    test = load_dataset(settings_for(*leaky).data).test
    clean = settings_for(*leaky, f"data.test={make_classes(tmp_path, 2, start=40)}")

    assert test.paths[test.leaked].tolist() == list(LEAKS)
    assert load_dataset(clean.data).test.leaked is None


def test_a_run_lists_its_leaks_and_evaluate_scores_without_them(leaky, tmp_path):
    run = fedltf.run(*QUICK, "method=fedavg", *leaky, f"output_dir={tmp_path}")
    test = load_dataset(settings_for(*leaky).data).test
    files = test.files[~test.leaked]
    labels = fedltf.load_model(run.folder).predict(files)
    right = sum(f"/{label}/" in file for label, file in zip(labels, files, strict=True))

    scores = json.loads(cli("evaluate", "--json", run.folder).stdout)

    accuracy = round(100 * right / 18, 2)  # Six of each class are left, so both are the same.
    assert scores["images"] == 20
    assert scores["without_leaks"] == {
        "images": 18,
        "test_accuracy": accuracy,
        "balanced_accuracy": accuracy,
    }
    assert f"training images, it is {accuracy:.2f}%" in cli("evaluate", run.folder).stdout
    assert set(LEAKS) < {row["path"] for row in read_csv(run.folder / "problems.csv")}


def test_evaluate_says_so_when_every_test_image_is_leaked(finished, tmp_path):
    for split in ("train", "test"):
        make_classes(tmp_path / split, 2, kinds=("bag", "trouser"))
    result = cli("evaluate", finished.folder, "data=folder", f"data.path={tmp_path}")
    assert "All are near-duplicates of training images" in result.stdout


@pytest.mark.parametrize("sites", [1, 3])
def test_copies_stay_on_one_side_of_the_holdout(tmp_path, sites):
    root = make_copied_classes(tmp_path)
    data = "data=folder", f"data.path={root}", "data.holdout=0.25", f"partition.sites={sites}"

    held = sides(*data)

    assert 18 <= sum(held.values()) <= 36
    assert straddling(held) == []
    assert straddling(sides(*data, "data.near_duplicates=false"))


def test_copies_join_the_groups_that_they_are_in(tmp_path):
    rows = rows_for(make_copied_classes(tmp_path), "*.bmp")
    for number in range(0, len(rows), 6):  # One copy each of two pictures.
        rows[number]["group"] = rows[number + 5]["group"] = f"patient {number}"
    table = write_table(tmp_path / "labels.csv", rows)
    place = {row["path"]: number // 6 for number, row in enumerate(rows)}

    held = sides("data=table", f"data.labels={table}", "data.holdout=0.25", "partition.sites=1")

    assert sum(held.values()) == 18
    assert straddling(held, place.get) == []


def test_data_without_copies_keeps_its_holdout(tmp_path):
    data = "data=folder", f"data.path={make_classes(tmp_path)}", "partition.sites=2"
    assert sides(*data) == sides(*data, "data.near_duplicates=false")


def test_blank_images_match_only_their_exact_copies_and_look_alikes_are_warned_of(tmp_path):
    for number in range(40):
        save(
            tmp_path / f"scene/{number}.png",
            pictures("bag")[0] // 2 + noise((28, 28), number, most=2),
        )
        save(tmp_path / f"blank/{number:02}.png", np.full((28, 28), max(1, number), np.uint8))

    found = check("data=folder", f"data.path={tmp_path}")

    assert problems(found) == {"blank/01.png": "near-duplicate of blank/00.png"}
    assert "40 images are so alike" in found["warnings"][0]
