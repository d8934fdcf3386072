"""Whole runs on a user's images."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from flwr.common.serde import message_to_proto
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fedltf
from client_app.site.data import SiteData
from client_app.tasks import TASKS
from fedltf.runtimes.inprocess import InProcessGrid
from fedltf_core.data.dataset import Dataset, Split, texts
from fedltf_core.data.public.locate import with_human_labels
from fedltf_core.data.shares import split_among_sites
from fedltf_core.metrics import ClassCounts
from fedltf_core.models import ModelSpec, Network
from fedltf_core.storage.model_file import read_model
from fedltf_core.training.memory import with_batches_that_fit
from tests.support.runs import same_weights, settings_for, weights_of
from tests.support.user_data import (
    KINDS,
    QUICK,
    all_suspects,
    check,
    make_classes,
    make_sites,
    pictures,
    read_csv,
    rows_for,
    save,
    snapshot,
    write_table,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    folders = (tmp_path / f"run-{number}" for number in range(100))
    return lambda *overrides: fedltf.run(*QUICK, f"output_dir={next(folders)}", *overrides)


def test_sites_without_a_test_set_score_themselves_and_send_no_file_name(
    run, tmp_path, monkeypatch
):
    root = make_sites(tmp_path / "images", count=20)
    save(root / "north/_unlabelled/scan-new.png", pictures("boot")[90])
    save(root / "west/_unlabelled/scan-alone.png", pictures("trouser")[90])
    before, sent, honest = snapshot(root), [], InProcessGrid._reply_to

    def overheard(grid, message):
        reply = honest(grid, message)
        sent.append(message_to_proto(reply).SerializeToString())
        return reply

    monkeypatch.setattr(InProcessGrid, "_reply_to", overheard)
    summary, folder = run("data=sites", f"data.path={root}")

    assert summary["test_accuracy"] is None
    assert summary["holdout_agreement"] > 80
    assert summary["balanced_holdout_agreement"] > 80
    assert [(s["name"], s["images"], s["held_out"], s["noise_rate"]) for s in summary["sites"]] == [
        ("north", 61, 6, None),
        ("south", 60, 6, None),
        ("west", 1, 0, None),
    ]
    rows = {row["path"]: row for row in all_suspects(folder)}
    assert rows.keys() == {row["path"] for row in rows_for(root)}
    for path, kind in [
        ("north/_unlabelled/scan-new.png", "boot"),
        ("west/_unlabelled/scan-alone.png", "trouser"),
    ]:
        assert [rows[path][key] for key in ("given_label", "suggested_label", "flagged")] == [
            "",
            kind,
            "false",
        ]
    assert len(sent) > 20
    assert not [reply for reply in sent if b"scan" in reply or b".png" in reply]
    assert snapshot(root) == before


def test_an_unlabelled_image_serves_stage_one_alone(run, tmp_path):
    data = ("data=sites", f"data.path={make_sites(tmp_path / 'images')}")

    def both():
        return [weights_of(run(*data, f"method={m}").folder) for m in ("fedltf", "fedavg")]

    without = both()
    save(tmp_path / "images/north/_unlabelled/new.png", pictures("boot")[90])
    assert [same_weights(a, b) for a, b in zip(without, both(), strict=True)] == [False, True]


def test_true_labels_and_the_order_of_rows_change_no_weight(run, tmp_path):
    rows = rows_for(make_classes(tmp_path / "images", 30))
    data = ("data=table", f"data.labels={tmp_path / 'images/labels.csv'}", "partition=dirichlet")
    write_table(tmp_path / "images/labels.csv", rows)
    plain = run(*data)
    truths = [{**row, "true_label": "BAG" if n % 2 else "another"} for n, row in enumerate(rows)]
    write_table(tmp_path / "images/labels.csv", truths[::-1])

    informed = run(*data)

    assert same_weights(weights_of(informed.folder), weights_of(plain.folder))
    assert all_suspects(informed.folder) == all_suspects(plain.folder)
    sites = informed.summary["sites"]
    assert sum(site["images"] * site["noise_rate"] for site in sites) == pytest.approx(75)


def test_no_held_out_image_is_trained_on(run, tmp_path, monkeypatch):
    seen, honest = set(), SiteData.images

    def noted(data, rows):
        seen.update(data.paths[row] for row in rows)
        return honest(data, rows)

    monkeypatch.setattr(SiteData, "images", noted)
    summary = run("data=sites", f"data.path={make_sites(tmp_path / 'images')}").summary
    assert len(seen) == 84 - sum(site["held_out"] for site in summary["sites"]) == 76


@given(
    st.lists(st.integers(0, 14), min_size=40, max_size=90),
    st.integers(0, 99),
    st.sampled_from(["iid", "dirichlet"]),
)
def test_a_group_stays_at_one_site_and_on_one_side(groups, seed, partition):
    groups = np.array([*groups, *range(15)])
    names = texts([str(row) for row in range(len(groups))])
    train = Split(
        None, groups % 3, files=names, digests=names, groups=texts([f"g{g}" for g in groups])
    )
    settings = GROUPED.with_values({"seed": seed, "partition.type": partition})

    shares = split_among_sites(Dataset(("a", "b", "c"), train, Split(None, groups[:0])), settings)

    places = {
        (group, site, held)
        for site, share in shares.items()
        for group, held in zip(groups[share.rows], share.held_out, strict=True)
    }
    assert len(places) == 15
    assert sorted(row for share in shares.values() for row in share.rows) == list(
        range(len(groups))
    )
    assert any(held for *_, held in places)
    assert all(share.held_out.mean() <= 0.5 for share in shares.values())


GROUPED = settings_for("data=folder", "data.path=x", "partition=dirichlet", "partition.sites=3")


def test_large_twelve_bit_images_train_with_the_defaults_and_predict_alike(tmp_path):
    for kind in ("bag", "trouser"):
        for number in range(8):
            large = Image.fromarray(pictures(kind)[number]).resize((1024, 900))
            split = "train" if number < 6 else "test"
            save(
                tmp_path / f"images/{split}/{kind}/{number}.tif",
                np.asarray(large).astype(np.uint16) * 16,
            )

    summary, folder = fedltf.run(
        "data=folder", f"data.path={tmp_path / 'images'}", f"output_dir={tmp_path / 'run'}"
    )

    model, spec = fedltf.load_model(folder), read_model(folder)[1]
    assert (spec.image_size, spec.channels, spec.white_level) == (224, 1, 4095)
    assert summary["test_accuracy"] == 100
    files = sorted(tmp_path.glob("images/test/*/*"))
    assert model.predict(files) == [file.parent.name for file in files]
    eight_bit = (np.asarray(Image.open(files[0])) // 16).astype(np.uint8)
    assert model.predict_proba(eight_bit) == pytest.approx(model.predict_proba(files[0]), abs=0.02)


def test_a_cache_lost_in_mid_run_is_rebuilt_unless_a_file_has_changed(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / "cache"))
    root = make_sites(tmp_path / "images")
    data = ("data=sites", f"data.path={root}", "method=fedavg")
    straight, honest, damage = run(*data), TASKS["supervised"], []

    def after_a_clean_up(job):
        shutil.rmtree(tmp_path / "cache")
        for file in damage:
            save(file, pictures("boot")[99])
        return honest(job)

    monkeypatch.setitem(TASKS, "supervised", after_a_clean_up)
    assert same_weights(weights_of(run(*data).folder), weights_of(straight.folder))
    damage += [root / "north/bag/scan0.png", root / "south/bag/scan14.png"]
    with pytest.raises(
        fedltf.RunError, match="north, south: its data has changed since the run began"
    ):
        run(*data)


def test_balanced_accuracy_and_a_class_that_is_never_predicted(run, tmp_path):
    agreement = ClassCounts.from_predictions(
        torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 1]), 3
    )
    assert (agreement.accuracy, agreement.balanced_accuracy, agreement.never_predicted) == (
        75,
        50,
        [1],
    )

    make_classes(tmp_path / "images/train", 20, kinds=("bag", "boot"))
    make_classes(tmp_path / "images/test", 4, 30)
    summary = run("data=folder", f"data.path={tmp_path / 'images'}").summary
    assert any("never predicts trouser" in warning for warning in summary["warnings"])
    assert summary["balanced_accuracy"] == summary["test_accuracy"] <= 66.67


def test_a_site_named_like_a_path_stays_in_the_run_folder(run, tmp_path):
    rows = rows_for(make_classes(tmp_path / "images"))
    rows = [{**row, "site": ["../../out", ".."][n % 2]} for n, row in enumerate(rows)]
    table = write_table(tmp_path / "images/labels.csv", rows)

    folder = run("data=table", f"data.labels={table}", "method=fedavg").folder

    assert len(all_suspects(folder)) == 42
    assert {path.name for path in tmp_path.iterdir()} == {"images", folder.name}


def test_a_default_batch_shrinks_to_fit_and_a_named_one_is_refused():
    spec = ModelSpec("resnet18", 3, 224, ("a", "b"))

    def fitted(*overrides):
        settings = settings_for("preset=paper", *overrides)
        return with_batches_that_fit(
            settings, Network(spec), spec, memory=4 << 30, largest_site=999
        )[0]

    # A ResNet-18 keeps about 22 MB per image at this size.
    assert [phase.batch_size for phase in fitted().phases.values()] == [16, 512, 32]
    assert fitted("finetune.batch_size=64").phases["finetune"].batch_size == 64
    with pytest.raises(fedltf.SettingsError, match=r"finetune.batch_size=512 needs about"):
        fitted("finetune.batch_size=512")


def test_a_public_data_set_can_be_resized(train):
    assert fedltf.load_model(train("data.image_size=16", "method=fedavg").folder).image_size == 16


def test_cifar_n_gives_the_chosen_labels_and_refuses_another_order(tmp_path):
    clean = np.arange(20) % 10
    with zipfile.ZipFile(file := tmp_path / "CIFAR-10_human.pt", "w") as archive:
        sets = {"clean_label": clean, "worse_label": clean // 2, "random_label2": clean // 3}
        archive.writestr("CIFAR-10_human/data.pkl", pickle.dumps(sets, protocol=2))

    def labelled(labels, *overrides):
        cifar = Dataset(tuple("0123456789"), Split(None, labels), None)
        return with_human_labels(cifar, file, settings_for("data=cifar10n", *overrides).data).train

    assert np.array_equal(labelled(clean).labels, clean // 2)
    assert np.array_equal(labelled(clean).true_labels, clean)
    assert np.array_equal(labelled(clean, "data.label_set=random2").labels, clean // 3)
    with pytest.raises(fedltf.DataError, match="its order is another"):
        labelled(clean[::-1])
    with pytest.raises(fedltf.DataError, match=r"Fetch CIFAR-100_human\.pt"):
        fedltf.run("data=cifar100n", f"output_dir={tmp_path / 'run'}")


def test_clothing1m_follows_its_protocol(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fedltf_core.data.user_data.layouts.PROTOCOL_IMAGES", 36)
    root = tmp_path / "clothing"
    rows = rows_for(make_classes(root / "images", 16))
    names = list(KINDS)[::-1]
    keys = [f"images/{row['path']}" for row in rows]
    labels = [f"{key} {names.index(row['label'])}" for key, row in zip(keys, rows, strict=True)]
    for name, lines in {
        "category_names_eng": names,
        "noisy_label_kv": [f"{key} {number % 2}" for number, key in enumerate(keys)],
        "clean_label_kv": labels[::8],
        "noisy_train_key_list": [key for key in keys if key not in keys[::8]],
        "clean_test_key_list": keys[::8],
    }.items():
        (root / f"{name}.txt").write_text("\n".join(lines))
    data = ("data=clothing1m", f"data.path={root}")

    found = check(*data)
    results = [run(*data, "method=fedavg", "data.image_size=32") for _ in range(2)]

    assert found["preprocessing"] == {
        "channels": 3,
        "image_size": 256,
        "fit": "crop",
        "white_level": None,
    }
    assert found["test"]["per_class"] == dict.fromkeys(names, 2)
    assert [site["per_class"]["bag"] for site in found["sites"]] == [0]
    assert len(read_csv(results[0].folder / "sites/site-00/suspects.csv")) == 36
    assert read_model(results[0].folder)[1].crop == 28
    assert same_weights(*(weights_of(result.folder) for result in results))
    assert settings_for(*data).partition.alpha == 0.5
