"""`model.from`."""

import shutil

import pytest
import torch

import fedltf
from fedltf.autoconfig.earlier_run import repeat_overrides
from fedltf.autoconfig.overrides import train_overrides
from server_app.planning.preflight import preflight
from tests.support.backbones import timm_model
from tests.support.runs import (
    FEW,
    ROOT,
    same_weights,
    settings_for,
    stopped,
    summary_of,
    weights_of,
)
from tests.support.user_data import QUICK, make_classes, refusal

FEDAVG = (*QUICK, "method=fedavg", "partition.sites=1")


def planned(*overrides, tmp_path):
    return preflight(settings_for(*overrides, f"output_dir={tmp_path / 'planned'}"))


def backbone_of(weights):
    return {key: value for key, value in weights.items() if key.startswith("backbone.")}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A LeNet-5 that knows bag, boot and trouser, at an unusual size."""
    root = tmp_path_factory.mktemp("saved")
    data = "data=folder", f"data.path={make_classes(root / 'images')}"
    pixels = "data.image_size=20", "data.fit=pad"
    return fedltf.run(*FEDAVG, *data, *pixels, "model=lenet5", f"output_dir={root / 'run'}").folder


def test_the_heads_rows_follow_their_classes_by_name(saved, tmp_path):
    images = make_classes(tmp_path / "images", names=("Trouser", "apron", "bag"))
    data = "data=folder", f"data.path={images}"

    plan = planned(*FEDAVG, *data, f"model.from={saved}", tmp_path=tmp_path)

    before, now = weights_of(saved), plan.network.state_dict()
    assert same_weights(backbone_of(before), backbone_of(now))
    for part in ("head.weight", "head.bias"):
        rows = dict(zip(plan.model.classes, now[part], strict=True))
        bag, _, trouser = before[part]
        assert torch.equal(rows["bag"], bag)
        assert torch.equal(rows["Trouser"], trouser)
        assert torch.allclose(rows["apron"], (bag + trouser) / 2)
    assert (plan.model.architecture, plan.model.image_size, plan.model.fit) == ("lenet5", 20, "pad")
    assert any("New classes: apron." in note for note in plan.notes)
    assert any("will never predict: boot." in warning for warning in plan.warnings)


def test_stage_1_is_skipped_and_the_labels_in_the_backbone_are_remembered(saved, tmp_path):
    job = *FEW, f"model.from={saved / 'model.safetensors'}", "finetune.rounds=0"

    plan = planned(*job, tmp_path=tmp_path)

    assert plan.settings.phases["pretrain"].rounds == 0
    assert not plan.model.label_free_backbone
    assert settings_for(*job, "pretrain.rounds=2").phases["pretrain"].rounds == 2


@pytest.mark.parametrize(
    "still",
    [
        "method=fedavg train.lr=1e-12",
        "method=coteaching train.lr=1e-12 train.forget_rate=0.2",
        "method=fedltf probe.lr=1e-12 probe.standardise=true finetune.rounds=0",
    ],
)
def test_a_run_that_learns_nothing_keeps_the_saved_model(saved, tmp_path, still):
    data = "data=folder", f"data.path={saved.parent / 'images'}", "partition.sites=1"
    job = *QUICK, *data, *still.split()

    run = fedltf.run(*job, f"model.from={saved}", f"output_dir={tmp_path / 'run'}").folder

    torch.testing.assert_close(weights_of(run), weights_of(saved), atol=1e-4, rtol=0)


def test_a_stopped_run_goes_on_without_the_saved_model(saved, tmp_path, monkeypatch):
    copy = shutil.copy(saved / "model.safetensors", tmp_path)
    job = *FEW, "method=fedavg", f"model.from={copy}"
    whole = fedltf.run(*job, f"output_dir={tmp_path / 'whole'}").folder
    run = stopped(tmp_path / "stopped", monkeypatch, *job, before=1)
    (tmp_path / "model.safetensors").unlink()

    fedltf.resume(run)

    assert same_weights(weights_of(run), weights_of(whole))


@pytest.mark.slow
def test_train_goes_on_from_a_pretrained_backbone_without_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = make_classes(tmp_path / "images", kinds=("bag", "boot"))
    timm_model("resnet10t", folder := tmp_path / "backbone")
    first = fedltf.train(images, *QUICK, f"model.name={folder}", "data.image_size=32").folder
    shutil.rmtree(folder)
    make_classes(images, kinds=("trouser",))

    second = fedltf.train(images, *QUICK, f"model.from={first}").folder

    assert summary_of(second)["classes"] == ["bag", "boot", "trouser"]
    assert same_weights(backbone_of(weights_of(first)), backbone_of(weights_of(second)))
    assert fedltf.load_model(second).image_size == 32
    for earlier, overrides in ((first, [f"model.from={first}"]), (second, [])):
        again = settings_for(*repeat_overrides(images, earlier, overrides))
        assert (again.model.source, again.model.name) == (first, None)


def test_train_takes_the_saved_network_and_not_a_backbone(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = train_overrides(saved.parent / "images", [f"model.from={saved}"])
    assert settings_for(*chosen).model.type == "lenet5"


def test_a_model_of_the_first_release_is_a_start(tmp_path):
    file = ROOT / "tests/stored/v1/model.safetensors"
    plan = planned(*FEW, f"model.from={file}", tmp_path=tmp_path)
    assert same_weights(backbone_of(plan.network.state_dict()), backbone_of(weights_of(file, "")))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.from={run}", "model=resnet18"], "brings its own network, model=lenet5"),
        (["model.from={run}", "model.name=resnet18"], "brings its own network"),
        (["model.from={run}", "data.image_size=28"], "built for data.image_size=20"),
        (["model.from={run}", "data=folder", "data.channels=3"], "built for data.channels=1"),
        (["model.from={run}/lost"], "is no model that FedLTF saved"),
        (["model.from={run}/sites"], "is no model that FedLTF saved"),
        (["model.from={run}/config.yaml"], "is no model that FedLTF saved"),
        (["model=pretrained", "model.name={run}"], "write model.from="),
        (["model=pretrained", "model.name=run/model.safetensors"], "write model.from=run/model."),
    ],
)
def test_a_dry_run_refuses_what_cannot_be_a_start(saved, monkeypatch, overrides, expected):
    monkeypatch.chdir(saved.parent)
    assert expected in refusal("run", "--dry-run", *(each.format(run=saved) for each in overrides))
