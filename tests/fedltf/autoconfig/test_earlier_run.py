"""`fedltf train --from`."""

import shlex
import shutil

import pytest

import fedltf
from fedltf.autoconfig.earlier_run import repeat_overrides
from fedltf_core.data.reviewed import APPLIED_REVIEWS
from fedltf_core.events import listening
from fedltf_core.settings.resolve import resolve_settings, split_overrides
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import Review, append_reviews, read_reviews, write_reviews
from server_app.planning.backbone import BACKBONES
from server_app.records.run_folder import RunFolder, settings_yaml
from tests.support.runs import ROOT, same_weights, settings_for, summary_of, weights_of
from tests.support.user_data import (
    QUICK,
    all_suspects,
    cli,
    make_classes,
    noise,
    refusal,
    rows_for,
    save,
    snapshot,
    write_table,
)

DINO, _, RESNET18 = (each.name for each in BACKBONES)
FROZEN = (
    *("method=fedltf_plus", "partition.sites=1", "model=pretrained", "finetune.rounds=0"),
    *(f"model.name={RESNET18}", "model.input_size=128", "seed=7"),
)


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_classes(tmp_path / "Zoë's $photos", 14)


def begun(folder, *overrides, deployed=False):
    """A run that has written its settings, and nothing else."""
    overrides = [*overrides, f"output_dir={folder}"]
    folder.mkdir()
    settings = resolve_settings(overrides, base_dir=folder.parent, deployed=deployed)
    (folder / "config.yaml").write_text(settings_yaml(settings))
    return folder


@pytest.fixture
def run(images, tmp_path):
    return begun(tmp_path / "run", "data=folder", f"data.path={images}", *FROZEN)


def chosen_for(path, run, *overrides):
    chosen = repeat_overrides(path, run, overrides)
    settings_for(*chosen)  # None is idle or refused.
    return split_overrides(chosen)


def test_the_runs_overrides_are_taken_and_nothing_is_added(images, run, tmp_path):
    source = "data=folder", f"data.path={images}"
    assert chosen_for(images, run) == split_overrides([*FROZEN, *source])
    plain = begun(tmp_path / "plain", *source, "pretrain.from=elsewhere")
    assert chosen_for(images, plain) == split_overrides(source)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("seed=1", {"seed": "1", "model.name": RESNET18}),
        ("method=fedavg", {"finetune.rounds": None, "model.name": RESNET18}),
        ("finetune.rounds=2", {"keep_better_phase": "true"}),
        ("model=lenet5", {"model.name": None, "model.input_size": None, "seed": "7"}),
        (f"model.name={DINO}", {"model.input_size": "224"}),
        (f"model.name={RESNET18}", {"model.input_size": "128"}),
    ],
)
def test_an_override_wins_and_the_runs_make_way(images, run, overrides, expected):
    chosen = chosen_for(images, run, *overrides.split())
    assert {key: chosen.get(key) for key in expected} == expected


def test_a_table_keeps_its_columns_and_its_images_and_may_gain_sites(images, tmp_path):
    rows = [{"file": row["path"], "kind": row["label"]} for row in rows_for(images)]
    table = write_table(tmp_path / "labels.csv", rows)
    job = "data=table", f"data.labels={table}", f"data.path={images}", "data.columns.label=kind"
    run = begun(tmp_path / "run", *job, "partition.sites=1", "data.holdout=0.2")
    expected = split_overrides([*job, "partition.sites=1", "data.holdout=0.2"])
    assert chosen_for(table, run) == chosen_for(images, run) == expected

    extended = [
        {**row, "site": "ab"[n % 2], "split": "" if n % 7 else "test"} for n, row in enumerate(rows)
    ]
    longer = write_table(tmp_path / "longer.csv", extended)
    assert chosen_for(longer, run) == split_overrides(
        [*job, f"data.labels={longer}", "data.holdout=0.2"]
    )


def test_a_table_beside_class_folders_stays_unused(images, run):
    write_table(images / "labels.csv", rows_for(images))
    assert chosen_for(images, run)["data"] == "folder"


def test_every_source_of_reviews_counts_and_the_newest_comes_last(images, run, tmp_path):
    def reviews(*overrides):
        return read_reviews(
            settings_for(*repeat_overrides(images, run, overrides)).data.reviews,
        )

    applied, made, typed = (Review(f"bag/scan{n}.png", "boot") for n in range(3))
    write_reviews(run / APPLIED_REVIEWS, [applied])
    assert reviews() == [applied]
    write_reviews(run / "reviews.csv", [made])
    write_reviews(tmp_path / "typed.csv", [typed])
    before = snapshot(run)
    assert reviews() == [applied, made]
    assert reviews("data.reviews=typed.csv") == [applied, made, typed]
    assert chosen_for(images, run, "data.reviews=null")["data.reviews"] == "null"
    assert snapshot(run) == before


def begun_from(images, run, folder, *overrides):
    """A run that `--from` has begun, with the reviews that it keeps."""
    begun(folder, *repeat_overrides(images, run, overrides))
    new = RunFolder(folder)
    new.keep_reviews(read_reviews(new.read_settings().data.reviews))
    return folder


def labels_in(run):
    return {review.path: review.label for review in read_reviews(run / APPLIED_REVIEWS)}


def test_decisions_made_while_the_next_run_trains_are_not_lost(images, run, tmp_path):
    def decide(folder, **labels):
        append_reviews(folder / "reviews.csv", [Review(*each) for each in labels.items()])

    decide(run, a="bag", b="bag")
    decide(run, b="boot")
    second = begun_from(images, run, tmp_path / "second")
    decide(run, a="boot", b="bag", c="bag", d="bag")  # For b, an undo.
    decide(second, d="boot")
    third = begun_from(images, second, tmp_path / "third")
    assert labels_in(third) == {"a": "boot", "b": "bag", "c": "bag", "d": "boot"}

    decide(second, e="bag")
    fourth = begun_from(images, third, tmp_path / "fourth")
    assert labels_in(fourth) == labels_in(third) | {"e": "bag"}
    assert chosen_for(images, fourth)["data.reviews"] == str(fourth / "reviews.csv")


def test_a_typed_file_that_was_edited_counts_as_it_is_now(images, run, tmp_path):
    typed = tmp_path / "typed.csv"
    typed.write_text("path,label\n=a,bag\nb,bag\n")
    second = begun_from(images, run, tmp_path / "second", "data.reviews=typed.csv")
    assert chosen_for(images, second)["data.reviews"] == str(second / "reviews.csv")
    typed.write_text("path,label\n=a,bag\nb,boot\nc,bag\n")
    third = begun_from(images, second, tmp_path / "third")
    assert labels_in(third) == {"./=a": "bag", "b": "boot", "c": "bag"}
    typed.unlink()
    assert labels_in(begun_from(images, third, tmp_path / "fourth")) == labels_in(third)


def test_a_deleted_row_is_said_to_apply_still(images, run):
    write_reviews(run / APPLIED_REVIEWS, [Review("bag/scan0.png", "", "exclude")])
    write_reviews(run / "reviews.csv", [])
    said = []
    with listening(said.append):
        repeat_overrides(images, run, [])
    assert "they still apply: bag/scan0.png. To take one back" in said[-1].text


def test_what_cannot_be_repeated_is_refused_with_the_remedy(images, run, finished, tmp_path):
    def refused(earlier, *overrides):
        return refusal("train", images, "--from", earlier, *overrides)

    assert "is not a run" in refused(tmp_path / "lost")
    assert "is not a run" in refused(run / "config.yaml")
    assert "trained on data=sample. Repeat its `fedltf run`" in refused(finished.folder)
    assert "fedltf deploy run" in refused(begun(tmp_path / "deployed", deployed=True))
    assert "finetune.lr cannot affect" in refused(run, "finetune.lr=0.1")
    assert "is not a file" in refused(run, "data.reviews=lost.csv")
    assert "does not exist" in refusal("train", tmp_path / "lost", "--from", run)


def test_a_run_of_the_first_release_is_repeated(images):
    chosen = chosen_for(images, ROOT / "tests/stored/v1/stopped-with-copies")
    assert (chosen["model"], chosen["data.path"]) == ("lenet5", str(images))


@pytest.mark.slow
def test_reviews_pile_up_while_images_classes_and_sites_are_added(tmp_path, monkeypatch):
    def review(run, path, label, kind="suspect"):
        seen = Predictions.load(next(run.glob("sites/*")))
        digest = seen.digests[seen.paths.index(path)]
        append_reviews(run / "reviews.csv", [Review(path, label, "relabel", kind, digest)])

    monkeypatch.chdir(tmp_path)
    images = make_classes(tmp_path / "images", kinds=("bag", "boot"))
    job = *QUICK, "model=wavelet_cnn", "finetune.rounds=0", "data.holdout=0"
    first = fedltf.train(images, *job, "output_dir=first").folder
    review(first, "bag/scan0.png", "boot")
    review(first, "bag/scan1.png", "bag", "spot_check")

    said = cli("train", images, "--from", first, "output_dir=second").stdout
    (line,) = (line for line in said.splitlines() if line.startswith("  fedltf run "))
    assert cli(*shlex.split(line)[1:], "output_dir=again").exit_code == 0
    assert same_weights(weights_of("second"), weights_of("again"))
    review(tmp_path / "second", "boot/scan0.png", "bag")

    shutil.move(images, tmp_path / "moved")
    images.mkdir()
    shutil.move(tmp_path / "moved", images / "north")
    make_classes(images / "south", start=14)
    for number in range(80):  # So many that the median size is theirs.
        save(images / f"south/static/{number}.png", noise((40, 40), number))
    third = fedltf.train(images, from_run="second").folder

    summary = summary_of(third)
    assert summary["classes"] == ["bag", "boot", "static", "trouser"]
    assert [(s["name"], s["reviewed"], s["held_out"]) for s in summary["sites"]] == [
        ("north", 3, 1),
        ("south", 0, 0),
    ]
    given = {row["path"]: row["given_label"] for row in all_suspects(third)}
    assert (given["north/bag/scan0.png"], given["north/boot/scan0.png"]) == ("boot", "bag")
    assert summary["spot_check"]["images"] == 1
    assert fedltf.load_model(third).image_size == 28
