"""`fedltf train`. The hub is a cache in a temporary folder, and is never reached."""

import os
import shlex
import shutil
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import fedltf
from fedltf.autoconfig.overrides import train_overrides
from fedltf_core.models.pretrained.backbone import PretrainedBackbone
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.resolve import split_overrides
from server_app.planning import backbone
from server_app.planning.backbone import BACKBONES, Sizes, forward_passes
from tests.support.backbones import transformers_model
from tests.support.runs import BIN, closed_port_url, command, same_weights, settings_for, weights_of
from tests.support.user_data import (
    QUICK,
    cli,
    make_classes,
    make_sites,
    noise,
    refusal,
    rows_for,
    save,
    snapshot,
    write_table,
)

DINO, RESNET50, RESNET18 = (each.name for each in BACKBONES)
FP32 = ("device=cpu", "precision=fp32")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Cache empty files of all three backbones, and return the folder of each one's files."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    folders = {}
    for each in BACKBONES:
        root = tmp_path / "hub" / f"models--{each.name.replace('/', '--')}"
        folders[each.name] = root / "snapshots" / ("0" * 40)
        folders[each.name].mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs/main").write_text("0" * 40)
        for name in each.files:
            (folders[each.name] / name).touch()
    return folders


@pytest.fixture
def images(tmp_path):
    return make_classes(tmp_path / "Zoë's $photos", 14)


def chosen_for(path, *overrides):
    chosen = train_overrides(path, overrides)
    settings_for(*chosen)  # None is idle or refused.
    return split_overrides(chosen)


def test_class_folders_get_one_site_and_a_frozen_backbone(images):
    assert chosen_for(images) == {
        "method": "fedltf_plus",
        "data": "folder",
        "data.path": str(images),
        "federation.min_images": "1",
        "partition.sites": "1",
        "model": "pretrained",
        "finetune.rounds": "0",
        "model.name": DINO,
        "model.input_size": "224",
    }


def test_each_layout_is_recognised(tmp_path):
    def layout(path, *overrides):
        chosen = chosen_for(tmp_path / path, *overrides)
        table = os.path.basename(chosen.get("data.labels", ""))
        return chosen["data"], table, chosen.get("partition.sites")

    make_sites(tmp_path / "splits", ("train", "val", "test"), 3)
    (tmp_path / "splits/notes.csv").write_text("camera,lens\n1,2\n")
    rows = rows_for(sites := make_sites(tmp_path / "sites", count=3))
    assert layout("splits") == ("folder", "", "1")
    assert layout("sites") == ("sites", "", None)
    assert layout("sites", "data.classes=north,south") == ("folder", "", "1")

    write_table(sites / "pooled.csv", rows)
    assert layout("sites") == layout("sites/pooled.csv") == ("table", "pooled.csv", "1")
    assert layout("sites", "data=sites") == ("sites", "", None)

    write_table(sites / "held.csv", [{**row, "site": row["path"][:5]} for row in rows])
    assert layout("sites/held.csv") == ("table", "held.csv", None)
    assert layout("sites", f"data.labels={sites / 'held.csv'}") == ("table", "held.csv", None)
    assert "several label tables: held.csv" in refusal("train", sites)


def test_a_table_whose_labels_are_a_guess_does_not_win_over_class_folders(images):
    rows = [{"file": row["path"], "camera": n % 2} for n, row in enumerate(rows_for(images))]
    write_table(images / "cameras.csv", rows)

    assert chosen_for(images)["data"] == "folder"
    assert chosen_for(images, "data.columns.label=camera")["data"] == "table"


def test_a_path_that_cannot_be_used_is_refused_with_the_remedy(images, tmp_path):
    assert "does not exist" in refusal("train", tmp_path / "lost")
    assert "Name a folder of images" in refusal("train", images / "bag/scan0.png")
    assert "no class folders" in refusal("train", images / "bag")
    (images / "bag/labels.csv").write_text("file,kind,size\nscan0.png,bag,big\nscan1.png,hat,small")
    assert "data.columns.label=kind" in refusal("train", images / "bag")
    assert "use `fedltf run`" in refusal("train", images, "data=cifar10")
    assert "Did you mean seed?" in refusal("train", images, "sed=1")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("finetune.lr=1e-5", {"finetune.rounds": None, "keep_better_phase": "true"}),
        ("finetune.rounds=0", {"keep_better_phase": None}),
        ("finetune.rounds=1 keep_better_phase=false", {"keep_better_phase": "false"}),
        ("method=fedavg", {"finetune.rounds": None, "keep_better_phase": None}),
        ("method=finetune_ce", {"finetune.rounds": None}),
        ("model=small_cnn", {"model.name": None, "keep_better_phase": "true"}),
        (f"model.name={RESNET50}", {"model": "pretrained", "model.input_size": "128"}),
        ("model.name=timm/other", {"finetune.rounds": "0", "model.input_size": None}),
        ("partition.sites=3", {"partition.sites": "3"}),
        ("partition=dirichlet partition.alpha=1", {"partition.sites": None}),
        ("finetune.rounds=1 federation.fraction=0.5", {"partition.sites": None}),
        ("data.image_size=64", {"model.name": RESNET50, "model.input_size": None}),
        ("data.image_size=448", {"model.name": DINO, "model.input_size": None}),
    ],
)
def test_an_override_wins_and_ours_make_way(images, overrides, expected):
    chosen = chosen_for(images, *overrides.split())
    assert {key: chosen.get(key) for key in expected} == expected


def test_every_method_can_be_named(images):
    for method in choices("method"):
        told = ["train.forget_rate=0.2"] if method == "coteaching" else []
        assert chosen_for(images, f"method={method}", *told)["method"] == method


def test_the_work_counts_test_images_and_fine_tuning():
    job = (*FP32, "method=fedltf_plus", "model=pretrained", f"model.name={RESNET50}")
    sizes = Sizes([(3000, ("cpu", False))], tested=1000)
    assert forward_passes(settings_for(*job, "finetune.rounds=0"), sizes) == 4000
    # Two epochs at three passes an image, new features, and the test set after each round.
    tuned = settings_for(*job, "finetune.rounds=2")
    assert forward_passes(tuned, sizes) == 4000 + 2 * 3 * 3000 + 3000 + 2 * 1000


@pytest.mark.parametrize(
    ("overrides", "min_images", "seconds", "fine_tunes", "remedy"),
    [
        (f"model.name={RESNET18}", 42, 5, True, "add finetune.rounds=0"),
        (f"model.name={RESNET18}", 42, 3, False, "add finetune.rounds=5"),
        (f"model.name={RESNET18} model.input_size=64", 42, 3, True, "add finetune.rounds=0"),
        (f"model.name={RESNET18}", 43, 5, False, None),
        (f"model.name={RESNET18} finetune.rounds=0", 42, 5, False, None),
        (f"model.name={RESNET50}", 42, 500, False, None),
        ("seed=1", 42, 500, False, None),
    ],
)
def test_it_fine_tunes_a_tuned_backbone_on_enough_images_in_the_time(
    images, monkeypatch, capsys, overrides, min_images, seconds, fine_tunes, remedy
):
    monkeypatch.setattr(backbone, "_FEWEST_TO_FINE_TUNE", min_images)
    monkeypatch.setattr(backbone, "BUDGET_SECONDS", seconds)
    chosen = chosen_for(images, *FP32, *overrides.split())
    assert (chosen.get("finetune.rounds") != "0") == fine_tunes
    assert ("keep_better_phase" in chosen) == fine_tunes
    said = capsys.readouterr().out
    assert remedy in said if remedy else "Fine-tuning" not in said


# 42 images take 3.2 s at 13 a second, 0.86 s at 49, and 0.39 s at 109.
@pytest.mark.parametrize(
    ("seconds", "name", "better"),
    [(3.3, DINO, None), (3.2, RESNET50, DINO), (0.8, RESNET18, RESNET50), (0, RESNET18, RESNET50)],
)
def test_the_best_backbone_in_the_time_is_taken(images, monkeypatch, capsys, seconds, name, better):
    monkeypatch.setattr(backbone, "BUDGET_SECONDS", seconds)
    assert chosen_for(images, *FP32)["model.name"] == name
    said = capsys.readouterr().out
    assert f"add model.name={better}." in said if better else "A better one" not in said


def test_large_images_are_shrunk_to_what_the_disk_can_hold(tmp_path, monkeypatch, capsys):
    for seed, name in enumerate("ab"):
        save(tmp_path / f"large/{name}/scan.png", noise((300, 300), seed))
    assert chosen_for(tmp_path / "large")["data.image_size"] == "224"

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 128 * 128))
    chosen = chosen_for(tmp_path / "large")
    assert (chosen["model.name"], chosen["data.image_size"]) == (RESNET50, "128")
    assert "more room in the image cache" in capsys.readouterr().out


def test_without_a_network_a_cached_backbone_is_taken(images, hub, capsys):
    (hub[DINO] / "model.safetensors").unlink()
    assert chosen_for(images)["model.name"] == RESNET50
    assert "the hub cannot be reached" in capsys.readouterr().out


def test_without_the_extra_it_says_so_and_trains_wavelet_cnn(images, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)

    summary, folder = fedltf.train(images, *QUICK, quiet=True)

    printed = capsys.readouterr()
    assert not printed.out
    assert "pip install '.[pretrained]'`. Going on with wavelet_cnn" in printed.err
    assert "type: wavelet_cnn" in (folder / "config.yaml").read_text()
    assert summary["status"] == "completed"
    assert "pip install" in refusal("train", images, "model=pretrained")


@pytest.mark.slow
def test_without_a_network_it_says_so_and_goes_on(images, tmp_path):
    result = command(
        BIN / "fedltf", "train", images, *QUICK, "data.image_size=8", cwd=tmp_path,
        HF_HOME=str(tmp_path / "empty"), HF_ENDPOINT=closed_port_url(),
    )  # fmt: skip
    assert result.returncode == 0, result.stderr
    assert "the hub cannot be reached" in result.stderr
    assert " model=wavelet_cnn keep_better_phase=true " in result.stdout


def test_the_printed_command_gives_the_same_weights(images, hub, tmp_path, monkeypatch):
    transformers_model("ViT", hub[DINO])
    seen, honest = [], PretrainedBackbone.forward

    def counted(self, pixels):
        seen.append(int(pixels.flatten(1).any(dim=1).sum()))  # Black ones fill batches up.
        return honest(self, pixels)

    monkeypatch.setattr(PretrainedBackbone, "forward", counted)
    test = make_classes(tmp_path / "test", 4, 20)

    result = cli("train", images, f"data.test={test}")

    assert result.exit_code == 0, result.output
    assert sum(seen) == 42 + 12
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("  fedltf run "))
    assert cli(*shlex.split(line)[1:], "report.draw=false").exit_code == 0
    first, second = (tmp_path / "runs").iterdir()
    assert same_weights(weights_of(first), weights_of(second))
    assert fedltf.load_model(first).image_size == 28  # The backbone enlarges, not the cache.


def test_started_among_the_images_it_writes_beside_them(images, tmp_path, monkeypatch):
    before = snapshot(images)
    monkeypatch.chdir(images / "bag")

    folder = fedltf.train("..", *QUICK, "model=lenet5", "pretrain.rounds=0").folder

    assert folder.parent == tmp_path / "runs"
    assert snapshot(images) == before
