"""Whole runs whose score must hold: images in groups, sites that differ, raters and reviews."""

import numpy as np
import pytest
from PIL import Image

import fedltf
from client_app.site.folder import SiteStore
from fedltf.review.results import find_results
from fedltf.review.spot_check import draw_spot_check
from fedltf_core.storage.reviews import Review, write_reviews
from tests.support.runs import EIGHT_PX, settings_for
from tests.support.user_data import (
    KINDS,
    QUICK,
    all_suspects,
    make_classes,
    make_sites,
    noise,
    pictures,
    rows_for,
    save,
    write_table,
)

pytestmark = pytest.mark.slow

PLUS = (*QUICK, "method=fedltf_plus", "federation.min_images=1")
FROZEN, ONE_SITE = "finetune.rounds=0", "partition.sites=1"


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in range(9))
    return lambda *overrides: fedltf.run(*PLUS, f"output_dir={next(folders)}", *overrides)


@pytest.fixture(scope="module")
def exposures(tmp_path_factory):
    """Five exposures of each of 40 patterns, whose labels say nothing of their looks."""
    root = tmp_path_factory.mktemp("exposures")
    for thing in range(40):
        pattern = Image.fromarray(noise((5, 5), thing)).resize((16, 16), Image.Resampling.BICUBIC)
        for view in range(5):
            pixels = np.asarray(pattern) * (0.6 + 0.06 * view) + noise(
                (16, 16), 5 * thing + view, most=12
            )
            save(root / "ab"[thing % 2] / f"{thing}-{view}.png", pixels.astype(np.uint8))
    return "data=folder", f"data.path={root}", ONE_SITE


def thing_of(path):
    return path.split("-")[0]


def test_folds_replace_the_holdout_only_if_the_backbone_is_frozen_and_none_is_named():
    def holdout(*overrides):
        return settings_for(
            "method=fedltf_plus", "data=folder", "data.path=x", *overrides
        ).data.holdout

    assert holdout(FROZEN) == 0
    assert holdout(FROZEN, "data.holdout=0.2") == 0.2
    assert holdout() == holdout(FROZEN, "model=small_cnn") == 0.1


def test_every_image_is_scored_and_trained_on_and_the_seed_changes_no_fold(run, tmp_path):
    root = make_classes(make_sites(tmp_path / "sites") / "north", 3, 60, ["bag"], ["rare"]).parent
    data = ("data=sites", f"data.path={root}", EIGHT_PX, FROZEN)

    first, second = (run(*data, f"seed={seed}").summary for seed in (0, 1))

    assert [each["images"] for each in first["per_class"]] == [28, 28, 3, 28]
    assert (first["scored_by"], first["phases"][1]["images_counted"]) == ("folds", 87)
    assert [(s["held_out"], s["compared_images"]) for s in first["sites"]] == [(0, 45), (0, 42)]
    assert first["per_class"] == second["per_class"]


def test_exposures_of_one_thing_do_not_flatter_the_score(run, exposures, capsys):
    summary, folder = run(*exposures, FROZEN, "report.draw=true")
    flattered = run(*exposures, FROZEN, "data.look_alikes=false").summary

    assert flattered["holdout_agreement"] > 95
    assert summary["holdout_agreement"] < 75  # Chance, for 40 things, is 50 ± 16.
    assert summary["scored_groups"] == pytest.approx(40, abs=2)
    said = f"{summary['look_alikes']['images']} images look like others"
    assert summary["look_alikes"]["images"] > 150
    assert said in capsys.readouterr().out
    assert said in (folder / "report.html").read_text()


def test_a_holdout_keeps_them_together_too(run, exposures):
    summary, folder = run(*exposures, "finetune.rounds=1", "data.holdout=0.2")

    images = find_results(folder).predictions
    held, trained = (
        {thing_of(p) for p in np.array(images.paths)[rows]}
        for rows in (images.held_out, ~images.held_out)
    )
    assert (summary["scored_by"], summary["sites"][0]["held_out"]) == ("holdout", 40)
    assert len(held) == 8
    assert not held & trained
    assert all(
        images.classes[y] == path[0] for y, path in zip(images.given, images.paths, strict=True)
    )


def test_a_spot_check_draws_groups_and_stays_out_of_the_next_run(run, exposures, tmp_path):
    images = find_results(run(*exposures, FROZEN).folder).predictions

    drawn = [images.paths[row] for row in draw_spot_check(images, 20)]
    write_reviews(file := tmp_path / "r.csv", [Review(p, p[0], kind="spot_check") for p in drawn])
    summary, folder = run(*exposures, FROZEN, f"data.reviews={file}")

    later = find_results(folder).predictions
    assert len(set(map(thing_of, drawn))) == 20
    assert set(drawn) <= set(np.array(later.paths)[later.held_out])
    assert summary["spot_check"]["images"] == 20
    # A model that had learnt from their other exposures would get them all.
    assert summary["spot_check"]["interval"][1] < 99


def test_a_class_of_one_group_is_not_scored_and_not_flagged(run, tmp_path, capsys):
    root = make_classes(tmp_path / "images", 20)
    rows = [row | {"group": "one" if row["label"] == "bag" else ""} for row in rows_for(root)]
    table = write_table(root / "labels.csv", rows)

    summary, folder = run("data=table", f"data.labels={table}", FROZEN, ONE_SITE)

    assert summary["per_class"][0] == {
        "name": "bag",
        "images": 0,
        **dict.fromkeys(("recall", "interval", "auroc", "average_precision", "threshold")),
        **dict.fromkeys(("images_without", "missed_labels", "false_labels")),
    }
    assert "wrong labels: bag." in " ".join(summary["warnings"])
    assert {row["score"] for row in all_suspects(folder) if row["given_label"] == "bag"} == {
        "0.000000"
    }
    assert fedltf.load_model(folder).predict(pictures("bag")[500:]).count("bag") > 80


def test_the_score_is_also_given_on_the_labels_before_the_reviews(run, tmp_path):
    root = make_classes(tmp_path / "images", 30)
    for number in range(40, 50):
        save(root / "boot" / f"wrong{number}.png", pictures("trouser")[number])
    reviews = [Review(f"boot/wrong{number}.png", "trouser") for number in range(40, 50)]
    write_reviews(file := tmp_path / "reviews.csv", reviews)

    summary, _ = run(
        "data=folder",
        f"data.path={root}",
        FROZEN,
        ONE_SITE,
        f"data.reviews={file}",
        "data.image_size=16",
    )

    assert summary["holdout_agreement"] - summary["agreement_before_reviews"] == pytest.approx(
        10, abs=1
    )


def test_raters_who_tie_are_trained_on_and_get_a_suggestion(run, tmp_path):
    root, kinds = make_classes(tmp_path / "images", 30), list(KINDS)
    rows = []
    for number, row in enumerate(rows_for(root)):
        other = kinds[(kinds.index(row["label"]) + 1 + number // 3 % 2) % 3]
        votes = [row["label"], *[[row["label"]] * 2, [row["label"], other], [other]][number % 3]]
        rows += [row | {"label": vote, "annotator": f"r{n}"} for n, vote in enumerate(votes)]
    table = write_table(root / "labels.csv", rows)

    _, folder = run("data=table", f"data.labels={table}", "data.image_size=16", FROZEN, ONE_SITE)

    listed = {row["path"]: row for row in all_suspects(folder)}
    ties = [row for row in listed.values() if not row["given_label"]]
    assert len(ties) == 30
    assert sum(row["path"].startswith(row["suggested_label"]) for row in ties) >= 27
    assert SiteStore(folder / "sites/site-00").estimate().images == 90


@pytest.mark.parametrize("secure", ["false", "true"])
def test_a_site_that_tells_the_label_is_named_and_the_score_counts_its_cells(run, tmp_path, secure):
    """The class hardly shows, and the site plainly does."""
    for site, kind, counts in (("north", "bag", (120, 10)), ("south", "boot", (10, 120))):
        for number in range(130):
            label, pixels = int(number >= counts[0]), pictures(kind)[number].copy()
            pixels[:4, :4] = noise((4, 4), number, most=20 + 40 * label)
            save(tmp_path / "sites" / site / "ab"[label] / f"{number}.png", pixels)
    data = ("data=sites", f"data.path={tmp_path / 'sites'}", "data.image_size=16", FROZEN)

    summary, folder = run(*data, f"privacy.secure_aggregation={secure}", "report.draw=true")

    assert summary["site_effect"] == "shortcut"
    assert summary["holdout_agreement"] == pytest.approx(summary["cell_agreement"], abs=0.01)
    assert [each["images"] for each in summary["per_class"]] == [130, 130]
    # Four cells that weigh the same: 16 / (1/10 + 1/10 + 1/120 + 1/120) images at most.
    assert summary["scored_groups"] <= 73.9
    assert "takes the site for a shortcut" in (folder / "report.html").read_text()


def test_sites_that_share_no_class_are_told_that_the_run_cannot_tell(run, tmp_path, capsys):
    for kind in KINDS:
        make_classes(tmp_path / "sites" / f"{kind}-site", kinds=[kind])

    summary, _ = run("data=sites", f"data.path={tmp_path / 'sites'}", EIGHT_PX, FROZEN)

    assert summary["site_effect"] == "unknown"
    assert "knows the classes or only the sites" in capsys.readouterr().out
