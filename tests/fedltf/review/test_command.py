"""What `fedltf review` opens, refuses and exports."""

import os
import shutil
import socket

import numpy as np
import pytest

import fedltf
from fedltf.review.export import export_labels
from fedltf.review.results import find_results
from fedltf.review.spot_check import draw_spot_check
from fedltf_core.errors import DataError
from fedltf_core.storage.reviews import Review, write_reviews
from tests.support.review import predictions_of, results_of
from tests.support.runs import ROOT
from tests.support.user_data import (
    QUICK,
    check,
    cli,
    make_classes,
    read_csv,
    refusal,
    rows_for,
    write_table,
)

STORED = ROOT / "tests/stored"


def as_the_last_release_left_it(folder):
    for file in folder.rglob("predictions.safetensors"):
        file.unlink()


def test_a_run_points_to_the_review(trained, tmp_path):
    result = cli("run", *trained.overrides, "train.rounds=1", f"output_dir={tmp_path / 'a run'}")

    assert result.stdout.rstrip().endswith(f"fedltf review '{tmp_path / 'a run'}'")
    for page in ("suspects.html", "report.html"):
        assert "fedltf review" in (tmp_path / "a run/sites/north" / page).read_text()


def test_one_site_of_a_run_shares_the_runs_reviews_and_shows_its_raters_votes(run):
    rows = read_csv(table := run / "sites/north/suspects.csv")
    write_table(table, [row | {"votes": f"'={row['path']}"} for row in rows])

    results = find_results(run / "sites/north")

    assert (set(results.predictions.sites), results.reviews_file) == (
        {"north"},
        run / "reviews.csv",
    )
    assert results.votes == [f"={path}" for path in results.predictions.paths]


def test_a_deployed_site_reviews_its_latest_run_beside_its_settings(run, tmp_path):
    site = shutil.copytree(STORED / "v1/deployment/sites/north", tmp_path / "north")
    assert "No run has finished at north" in refusal("review", site)
    for name, age in (("latest", 2000), ("older", 1000)):
        shutil.copytree(run / "sites/north", site / "work/runs" / name)
        os.utime(site / "work/runs" / name / "suspects.csv", (age, age))

    for folder, name in ((site, "north, latest"), (site / "work/runs/older", "north, older")):
        results = find_results(folder)
        assert (results.name, results.reviews_file) == (name, site / "reviews.csv")

    as_the_last_release_left_it(site)
    assert "train once more" in refusal("review", site)


def test_a_run_of_the_last_release_gets_its_predictions_from_its_model(run):
    def by_path(name):
        return [np.array(getattr(each, name))[np.argsort(each.paths)] for each in (kept, rebuilt)]

    kept = find_results(run).predictions
    as_the_last_release_left_it(run)

    rebuilt = find_results(run).predictions

    for name in ("paths", "sites", "files", "digests", "given", "suggested", "held_out"):
        assert np.array_equal(*by_path(name)), name
    assert np.allclose(*by_path("scores"), atol=1e-6)
    assert np.array_equal(*(each[by_path("held_out")[0]] for each in by_path("predicted")))


def test_such_a_run_is_refused_once_its_labels_have_changed(run):
    as_the_last_release_left_it(run)
    first, *rest = read_csv(table := run / "sites/north/suspects.csv")
    write_table(table, [first | {"given_label": ""}, *rest])

    assert "Train again on the data as it is now" in refusal("review", run)


def test_what_cannot_be_reviewed_is_told_what_to_do(run, tmp_path):
    assert "neither a run nor a deployed site" in refusal("review", tmp_path / "nothing")
    assert "fedltf resume" in refusal("review", STORED / "v1/stopped")
    assert "one at a time" in refusal("review", run, "--goal=model", "--spot-check=5")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Name another" in refusal("review", run, "--port", taken.getsockname()[1])
    (run / "sites/north/predictions.safetensors").write_bytes(b"cut")
    assert "is damaged" in refusal("review", run)
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("runtime: inprocess", "runtime: deploy"))
    assert "At each site" in refusal("review", run)


def test_a_finished_spot_check_prints_its_result_and_serves_nothing(run):
    images = find_results(run).predictions
    rows = draw_spot_check(images, 100)
    answers = [
        Review(images.paths[row], images.classes[images.predicted[row]], kind="spot_check")
        for row in rows
    ]
    write_reviews(run / "reviews.csv", answers)

    result = cli("review", run, "--spot-check", 100)

    assert f"of {len(rows)} held-out images, the accuracy is 100%" in result.stdout
    assert f"can score only {len(rows)} separate images" in result.stderr
    for reviews, is_headline in (
        (answers, True),
        ([r for r in answers if "north" in r.path], False),
    ):
        write_reviews(run / "reviews.csv", reviews)
        assert cli("report", run).exit_code == 0
        report = (run / "report.html").read_text()
        assert f"spot check of {len(reviews)} held-out images, the accuracy is 100%" in report
        assert ("<h1>The model gets 100% of images right" in report) == is_headline


def test_the_export_replaces_another_file_only_when_told_to(run, tmp_path):
    (out := tmp_path / "notes.csv").write_text("a year's work")

    assert "--overwrite" in refusal("review", run, "--export", out)
    assert out.read_text() == "a year's work"
    for option in (["--overwrite"], []):  # The same table again loses nothing.
        assert cli("review", run, "--export", out, *option).exit_code == 0
    assert len(read_csv(out)) == 85


def test_the_export_of_sites_folders_reads_back_as_the_corrected_data(trained, run, tmp_path):
    bag, boot, trouser = trained.classes
    wrong, out = f"north/{trouser}/<i>a boot.png", tmp_path / "corrected.csv"
    excluded = Review(f"north/{bag}/scan0.png", "", "exclude")
    write_reviews(run / "reviews.csv", [Review(wrong, boot.upper()), excluded])

    result = cli("review", run, "--export", out)

    assert "lists 84 images. Relabelled: 1. Left out: 1." in result.stderr
    assert {"path": wrong, "label": f"'{boot}", "site": "north"} in read_csv(out)
    found = check("data=table", f"data.labels={out}", f"data.path={trained.images}")
    north = next(site for site in found["sites"] if site["name"] == "north")
    assert north["per_class"] == {bag: 13, boot: 15, trouser: 14}
    assert "among your images" in refusal("review", run, "--export", trained.images / "new.csv")


def test_the_export_of_a_table_follows_a_rename_and_keeps_splits_and_groups(tmp_path):
    rows = [
        row | {"split": "test" if number % 4 == 3 else "train", "group": f"g{number}"}
        for number, row in enumerate(rows_for(make_classes(tmp_path, 8)))
    ]
    table = write_table(tmp_path / "labels.csv", rows)
    overrides = (*QUICK, "method=fedavg", "train.rounds=1", "data=table", f"data.labels={table}")
    run = fedltf.run(*overrides, f"output_dir={tmp_path / 'run'}", quiet=True).folder
    images = find_results(run).predictions
    digest = images.digests[images.paths.index(rows[0]["path"])]
    write_reviews(run / "reviews.csv", [Review(rows[0]["path"], "boot", digest=digest)])
    (tmp_path / rows[0]["path"]).rename(tmp_path / "a.png")
    before = write_table(table, [rows[0] | {"path": "a.png"}, *rows[1:]]).read_bytes()

    assert cli("review", run, "--export", tmp_path / "new.csv").exit_code == 0

    assert read_csv(tmp_path / "new.csv") == [
        rows[0] | {"path": "a.png", "label": "boot"},
        *rows[1:],
    ]
    for target in (table, run / "reviews.csv", tmp_path / "a.png", tmp_path / "new.xlsx"):
        assert "Name a" in refusal("review", run, "--export", target)
    assert table.read_bytes() == before


def test_the_export_keeps_classes_apart_that_differ_only_in_case(tmp_path):
    files = [row["path"] for row in rows_for(make_classes(tmp_path, 1))]
    rows = [{"path": file, "label": label} for file, label in zip(files, "Aa1", strict=True)]
    table = write_table(tmp_path / "labels.csv", rows)
    source = {"type": "table", "labels": table, "path": tmp_path, "classes": ["A", "a", "1"]}
    images = predictions_of([0, 1, 2], classes=source["classes"], source=source)
    results = results_of(images, tmp_path)
    write_reviews(results.reviews_file, map(Review, files, ["A", "A", "1.0"]))

    said = export_labels(results, tmp_path / "new.csv")

    assert read_csv(tmp_path / "new.csv") == [rows[0], rows[1] | {"label": "A"}, rows[2]]
    assert "Relabelled: 1." in said[0]


@pytest.mark.parametrize("key", ["reviews", "test"])
def test_the_export_replaces_no_table_that_the_run_was_given(tmp_path, key):
    (table := tmp_path / "typed.csv").write_text("path,label\n")
    source = {"type": "folder", "path": make_classes(tmp_path / "images", 1), key: table}
    with pytest.raises(DataError, match="would take the place of"):
        export_labels(results_of(predictions_of([0], source=source), tmp_path), table)
    assert table.read_text() == "path,label\n"
