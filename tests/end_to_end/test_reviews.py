"""Training on reviewed labels."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import fedltf
from client_app.tasks import TASKS
from fedltf_core.data.shares import split_among_sites
from fedltf_core.data.sources import load_dataset
from fedltf_core.metrics import wilson_interval
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import Review, append_reviews, now, read_reviews, write_reviews
from tests.support.runs import (
    EIGHT_PX,
    TINY,
    metrics_of,
    same_weights,
    settings_for,
    stopped,
    summary_of,
    weights_of,
)
from tests.support.user_data import (
    QUICK,
    all_suspects,
    check,
    cli,
    make_classes,
    make_sites,
    refusal,
    rows_for,
    snapshot,
    write_table,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def data(tmp_path):
    return "data=sites", f"data.path={make_sites(tmp_path / 'images')}", EIGHT_PX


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


def shares_of(*overrides):
    settings = settings_for(*overrides)
    dataset = load_dataset(settings.data)
    return dataset, split_among_sites(dataset, settings)


def confirming(folder, *job, every=1):
    """Review the given labels as they are, wrong ones too."""
    dataset, shares = shares_of(*job)
    reviews = [
        Review(dataset.train.paths[row], dataset.classes[label])
        for share in shares.values()
        for row, label in zip(share.rows, share.given_labels, strict=True)
    ]
    return reviews_in(folder, *reviews[::every])


def test_reviews_move_no_image_and_the_noise_rate_is_what_is_still_wrong(tmp_path):
    job = *TINY, "partition=dirichlet"
    dataset, before = shares_of(*job)
    name, first = next(iter(before.items()))
    wrong = np.flatnonzero(first.given_labels != first.true_labels)
    paths, truth = dataset.train.paths[first.rows[wrong]], first.true_labels[wrong]
    reviews = [Review(paths[0], "", "exclude"), Review(paths[1], dataset.classes[truth[1]])]

    _, after = shares_of(*job, reviews_in(tmp_path, *reviews))

    mended = after.pop(name)
    assert mended.rows.tolist() == np.delete(first.rows, wrong[0]).tolist()
    assert mended.noise_rate == (len(wrong) - 2) / (len(first.rows) - 1)
    for site, share in after.items():
        assert share.rows.tolist() == before[site].rows.tolist()
        assert share.given_labels.tolist() == before[site].given_labels.tolist()


def test_a_reviewed_label_counts_for_more_than_the_sites_others(tmp_path):
    job = *TINY, EIGHT_PX, "method=fedavg", "train.rounds=1"

    def weights(name, *reviews):
        return weights_of(fedltf.run(*job, *reviews, f"output_dir={tmp_path / name}").folder)

    plain = weights("plain")
    assert same_weights(weights("all", confirming(tmp_path, *job)), plain)
    assert not same_weights(weights("half", confirming(tmp_path, *job, every=2)), plain)


@pytest.mark.parametrize(
    ("method", "statistic", "untouched"),
    [
        (
            ("method=fedltf_label_correction", "finetune.relabel_above=0.01", "pretrain.rounds=0"),
            "relabelled",
            0,
        ),
        (
            ("method=fedcorr", "preprocess.relabel_above=0", "finetune.relabel_above=0"),
            "relabelled",
            0,
        ),
        (("method=fedknn",), "kept", 1),
    ],
)
def test_no_method_replaces_or_drops_a_reviewed_label(tmp_path, method, statistic, untouched):
    job = *TINY, EIGHT_PX, "partition.sites=2", *method

    folder = fedltf.run(*job, confirming(tmp_path, *job), f"output_dir={tmp_path / 'run'}").folder

    assert metrics_of(folder)[-1][statistic] == untouched


def test_a_spot_checked_image_is_held_out_with_its_copy_though_nothing_else_is(data, tmp_path):
    shutil.copy(tmp_path / "images/north/bag/scan0.png", tmp_path / "images/south/bag/copy.png")
    reviews = reviews_in(tmp_path, Review("north/bag/scan0.png", "bag", kind="spot_check"))

    dataset, shares = shares_of(*data, "data.holdout=0", reviews)

    held = [path for s in shares.values() for path in dataset.train.paths[s.rows[s.held_out]]]
    assert held == ["north/bag/scan0.png", "south/bag/copy.png"]


@pytest.fixture
def spot_checked(data, tmp_path):
    """Twelve answers at the north, of which three say that a bag is a boot."""
    reviews = [
        Review(
            f"north/{kind}/scan{n}.png", "boot" if kind == "bag" and n else kind, "", "spot_check"
        )
        for kind in ("bag", "boot", "trouser")
        for n in range(4)
    ]
    job = *QUICK, *data, "method=fedltf_plus", "finetune.rounds=0", "data.image_size=16"
    return (*job, reviews_in(tmp_path, *reviews), f"output_dir={tmp_path / 'run'}"), reviews


def test_a_later_run_scores_on_the_spot_check_and_says_so(spot_checked, tmp_path):
    job, reviews = spot_checked

    said = cli("run", *job, "report.draw=true").stdout

    folder = tmp_path / "run"
    predicted = fedltf.load_model(folder).predict([tmp_path / "images" / r.path for r in reviews])
    right = sum(name == review.label for name, review in zip(predicted, reviews, strict=True))
    found = summary_of(folder)["spot_check"]
    assert (found["sites"], found["images"], found["noise_rate"]) == (["north"], 12, 0.25)
    assert found["accuracy"] == round(100 * right / 12, 2) < 100
    assert tuple(found["interval"]) == wilson_interval(right, 12)
    sentence = f"spot check of 12 held-out images, the accuracy is {found['accuracy']:.0f}%"
    for text in (said, (folder / "report.html").read_text()):
        assert sentence in text
        assert "25% of their labels were wrong" in text
        assert "speaks only for north" in text
    assert "12 spot-checked labels right" in (folder / "sites/north/report.html").read_text()


@pytest.mark.parametrize(("task", "name"), [("spot_check", "model"), ("prepare", "reviews")])
def test_counts_of_reviews_that_cannot_be_are_refused(spot_checked, monkeypatch, task, name):
    honest = TASKS[task]

    def miscounting(job):
        report = honest(job)
        report.statistics[name][1] += 13
        return report

    monkeypatch.setitem(TASKS, task, miscounting)
    with pytest.raises(fedltf.RunError, match=r"north.* cannot be"):
        fedltf.run(*spot_checked[0])


def test_only_a_typed_list_without_a_confirmation_counts_as_corrections_alone(data, tmp_path):
    dataset, shares = shares_of(
        *data,
        reviews_in(
            tmp_path,
            Review("north/bag/scan0.png", "boot"),
            Review("north/bag/scan1.png", "bag", "keep", time=now()),
            Review("north/bag/scan2.png", "boot", "relabel", time=now()),
            Review("south/bag/scan14.png", "boot"),
            Review("south/bag/scan15.png", "bag"),
        ),
    )

    rows = np.concatenate([share.rows[share.one_sided] for share in shares.values()])
    assert list(dataset.train.paths[rows]) == ["north/bag/scan0.png"]


def test_a_reviewed_label_is_matched_to_its_class_as_a_tables_label_is(tmp_path):
    root = make_classes(tmp_path / "images", 5, names=("1", "ankle boot", "=x"))
    typed = {"=x/scan0.png": "1.0", "1/scan0.png": "Ankle  Boot", "1/scan1.png": "'=x"}
    table = write_table(tmp_path / "typed.csv", [{"path": p, "label": y} for p, y in typed.items()])
    data = "data=folder", f"data.path={root}", EIGHT_PX, "partition.sites=1"

    dataset, shares = shares_of(*data, f"data.reviews={table}")

    (share,) = shares.values()
    labels = dict(zip(dataset.train.paths[share.rows], share.given_labels, strict=True))
    assert [dataset.classes[labels[path]] for path in typed] == ["1", "ankle boot", "=x"]


def reviewed_at_the_north(data, folder):
    """Correct one bag and confirm another, as the page does."""
    train = shares_of(*data)[0].train
    digests = dict(zip(train.paths, train.digests, strict=True))
    reviews = [
        Review("north/bag/scan0.png", "boot", "relabel"),
        Review("north/bag/scan1.png", "bag", "keep"),
    ]
    return reviews_in(folder, *(replace(r, digest=digests[r.path], time=now()) for r in reviews))


def test_a_file_that_is_moved_to_its_reviewed_class_still_counts_as_corrected(data, tmp_path):
    reviews, north = reviewed_at_the_north(data, tmp_path), tmp_path / "images/north"
    (north / "bag/scan0.png").rename(north / "boot/moved.png")

    dataset, shares = shares_of(*data, reviews)

    share = shares["north"]
    paths = dataset.train.paths[share.rows[share.reviewed]]
    assert list(paths) == ["north/bag/scan1.png", "north/boot/moved.png"]
    assert share.labels_before[share.reviewed].tolist() == [0, 0]
    assert share.given_labels[share.reviewed].tolist() == [0, 1]
    assert not share.one_sided.any()


def test_corrections_that_a_table_has_taken_over_are_no_proof_of_right_labels(data, tmp_path):
    reviews, rows = reviewed_at_the_north(data, tmp_path), rows_for(tmp_path / "images")
    rows[0]["label"] = "boot"
    table = write_table(tmp_path / "labels.csv", rows)
    job = "data=table", f"data.labels={table}", *data[1:], "partition.sites=1", reviews

    (share,) = shares_of(*job)[1].values()

    assert share.one_sided.sum() == share.reviewed.sum() == 2
    assert "The data now has 1 of the reviews' corrections too" in check(*job)["warnings"][0]


@pytest.mark.parametrize("balance", ["false", "true"])
def test_the_probe_flags_no_reviewed_label(tmp_path, balance):
    job = (*TINY, EIGHT_PX, "method=fedltf_plus", "partition.sites=1", "finetune.rounds=1")
    reviews = confirming(tmp_path, *job, every=2)

    folder = fedltf.run(
        *job, f"probe.balance={balance}", reviews, f"output_dir={tmp_path / 'run'}"
    ).folder

    reviewed = {each.path for each in read_reviews(tmp_path / "reviews.csv")}
    # So many confirmations leave no label flagged, but only the reviewed ones are beyond doubt.
    doubted = {row["path"] for row in all_suspects(folder) if float(row["score"]) > 0}
    assert len(doubted) > 100
    assert not doubted & reviewed


def test_an_unfinished_spot_check_gives_no_figure_and_the_run_says_so(spot_checked, tmp_path):
    job, reviews = spot_checked
    reviews_in(tmp_path, *(replace(each, kind="unfinished_check") for each in reviews))

    summary = fedltf.run(*job, quiet=True).summary

    assert (summary["spot_check"], summary["reviewed"]) == (None, 12)
    assert any("spot check is unfinished" in each for each in summary["warnings"])
