"""Training on reviewed labels."""

import shutil

import pytest

import fedltf
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import Review, append_reviews, read_reviews, write_reviews
from tests.support.runs import same_weights, stopped, weights_of
from tests.support.user_data import (
    QUICK,
    all_suspects,
    check,
    make_sites,
    refusal,
    snapshot,
    write_table,
)


@pytest.fixture
def data(tmp_path):
    return "data=sites", f"data.path={make_sites(tmp_path / 'images')}"


def reviews_in(folder, *reviews):
    write_reviews(folder / "reviews.csv", reviews)
    return f"data.reviews={folder / 'reviews.csv'}"


def test_a_typed_file_changes_the_labels_and_never_the_images(data, tmp_path):
    typed = write_table(tmp_path / "typed.csv", [{"path": "north/bag/scan0.png", "label": "Boot"}])
    before = snapshot(tmp_path / "images")

    folder = fedltf.run(
        *QUICK, *data, "method=fedavg", f"data.reviews={typed}", f"output_dir={tmp_path / 'run'}"
    ).folder

    given = {row["path"]: row["given_label"] for row in all_suspects(folder)}
    assert (given["north/bag/scan0.png"], given["north/bag/scan1.png"]) == ("boot", "bag")
    north = Predictions.load(folder / "sites/north")
    assert north.classes[north.given[north.paths.index("north/bag/scan0.png")]] == "bag"
    assert read_reviews(folder / "reviews.csv") == read_reviews(typed)
    assert snapshot(tmp_path / "images") == before


def test_check_counts_the_reviewed_labels_and_names_reviews_without_an_image(data, tmp_path):
    found = check(
        *data,
        reviews_in(
            tmp_path,
            Review("north/bag/scan0.png", "boot"),
            Review("north/trouser/scan0.png", "", "exclude"),
            Review("north/bag/gone.png", "bag"),
        ),
    )

    assert found["sites"][0]["per_class"] == {"bag": 13, "boot": 15, "trouser": 13}
    assert "north/bag/gone.png" in found["warnings"][0]


def test_unusable_reviews_are_refused(data, tmp_path):
    assert "is not a file" in refusal("check", *data, f"data.reviews={tmp_path / 'none.csv'}")
    hat = reviews_in(tmp_path, Review("north/bag/scan0.png", "hat"))
    assert "no class: hat" in refusal("check", *data, hat)
    north = [file.relative_to(tmp_path / "images") for file in tmp_path.glob("images/north/*/*")]
    nothing = reviews_in(tmp_path, *(Review(str(path), "", "exclude") for path in north))
    assert "every image of north" in refusal("check", *data, nothing)


def test_a_resumed_run_keeps_the_reviews_that_it_began_with(data, tmp_path, monkeypatch):
    job = (
        *QUICK,
        *data,
        "method=fedavg",
        reviews_in(tmp_path, Review("north/bag/scan0.png", "boot")),
    )
    whole = fedltf.run(*job, f"output_dir={tmp_path / 'whole'}")
    folder = stopped(tmp_path / "stopped", monkeypatch, *job, before=2)
    append_reviews(folder / "reviews.csv", [Review("north/bag/scan1.png", "boot")])
    (tmp_path / "reviews.csv").unlink()
    shutil.rmtree(folder / "sites")

    fedltf.resume(folder)

    assert same_weights(weights_of(folder), weights_of(whole.folder))
    assert len(read_reviews(folder / "reviews.csv")) == 2
