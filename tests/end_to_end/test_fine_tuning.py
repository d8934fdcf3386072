"""The parts of fedltf_plus's fine-tuning, on tiny pretrained backbones."""

import re

import pytest
import torch
from safetensors.torch import load_file
from torch.autograd import grad
from torch.nn.functional import cross_entropy

import fedltf
from client_app.job import Job
from client_app.job.models import FrozenModels
from client_app.tasks import fedltf_plus
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.losses import forward_corrected_loss
from fedltf_core.models.backbones import TrainingCrop
from fedltf_core.models.pretrained.backbone import PretrainedBackbone
from fedltf_core.models.pretrained.blocks import split_network
from fedltf_core.probe.noise import posterior
from fedltf_core.targets import Target
from server_app.planning.first_model import first_model
from server_app.records.checkpoints import Checkpoints
from server_app.records.run_folder import RunFolder
from tests.support.backbones import dinov2_model, timm_model, transformers_model
from tests.support.runs import TINY, same_weights, settings_for, weights_of
from tests.support.user_data import QUICK, make_classes

SMALL = ("method=fedltf_plus", "data.train_images=150", "data.test_images=20", "partition.sites=2")
PLAIN = ("finetune.augment.min_crop_area=1", "finetune.augment.flip=0")


def saved(kind, folder):
    """Save a tiny backbone, and return the overrides that fine-tune it."""
    torch.manual_seed(0)
    if kind == "dinov2":
        dinov2_model(folder)
    else:
        (transformers_model if kind == "ViT" else timm_model)(kind, folder)
    return (*SMALL, "model=pretrained", f"model.name={folder}", "model.input_size=32")


@pytest.fixture
def resnet(tmp_path):
    return saved("test_resnet", tmp_path / "backbone")


def changed_names(folder):
    before, after = weights_of(folder, "checkpoints/probe.safetensors"), weights_of(folder)
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize(
    ("kind", "blocks"), [("test_resnet", 1), ("test_resnet", 4), ("dinov2", 2)]
)
def test_the_two_parts_are_the_network(kind, blocks, tmp_path):
    settings = settings_for(*saved(kind, tmp_path))
    network = first_model(settings, Target(("a", "b")), Preprocessing(1, 20)).network.eval()
    pixels = torch.rand(3, 1, 20, 20)

    early, last = split_network(network, blocks)

    assert torch.allclose(last(early(pixels)), network(pixels), atol=1e-6)
    assert {*early.parameters()} ^ {*last.parameters()} == {*network.parameters()}


def test_only_the_last_blocks_change_or_travel_and_the_early_ones_run_once(
    train, resnet, monkeypatch
):
    whole = train(*resnet, *PLAIN)
    seen, honest = [], PretrainedBackbone.prepared
    monkeypatch.setattr(
        PretrainedBackbone, "prepared", lambda self, x: seen.append(len(x)) or honest(self, x)
    )

    def run(epochs):
        seen.clear()
        cut = train(*resnet, *PLAIN, "finetune.blocks=1", f"finetune.local_epochs={epochs}")
        return cut, sum(seen)

    (cut, images), (_, images_in_more_epochs) = run(1), run(3)

    assert images == images_in_more_epochs
    parts = {n.removeprefix("backbone.network.").split(".")[0] for n in changed_names(cut.folder)}
    assert parts == {"layer4", "head"}
    assert any("conv1" in name and "layer" not in name for name in changed_names(whole.folder))
    sent = [each.summary["phases"][-1]["bytes_up"] for each in (cut, whole)]
    weights = weights_of(cut.folder).items()
    early = sum(each.nbytes for name, each in weights if not re.search("layer4|^head", name))
    assert sent[1] - sent[0] == pytest.approx(2 * 2 * early, rel=0.01)  # Two sites, two rounds.


@pytest.mark.parametrize("limit", ["_MOST_CACHED_BYTES", "_MOST_SHARE_OF_FREE_DISK"])
def test_outputs_too_large_to_keep_are_computed_again_to_the_same_end(
    train, resnet, monkeypatch, limit
):
    kept = weights_of(train(*resnet, *PLAIN, "finetune.blocks=2").folder)
    monkeypatch.setattr(fedltf_plus, limit, 0)
    if limit == "_MOST_CACHED_BYTES":
        monkeypatch.delattr(FrozenModels, "outputs_of")
    again = weights_of(train(*resnet, *PLAIN, "finetune.blocks=2").folder)
    within = 1e-4 if limit == "_MOST_CACHED_BYTES" else 0  # A full disk changes no bit.
    torch.testing.assert_close(again, kept, atol=within, rtol=0)


def test_a_protocols_crop_stays_random_before_frozen_blocks(train, resnet, monkeypatch):
    random, honest = [], TrainingCrop.forward

    def counted(crop, pixels):
        random.append(crop.training * len(pixels))
        return honest(crop, pixels)

    def randomly_cropped(blocks):
        random.clear()
        train(*resnet, *PLAIN, f"finetune.blocks={blocks}")
        return sum(random)

    monkeypatch.setattr(TrainingCrop, "forward", counted)
    monkeypatch.setattr("server_app.planning.first_model.training_crop", lambda _, side: side - 2)

    assert randomly_cropped(1) == randomly_cropped("null") > 0


@pytest.mark.parametrize("more", ["finetune.blocks=null", "finetune.blocks=2"])
def test_a_stopped_run_with_every_part_ends_as_an_unbroken_one(
    train, resnet, tmp_path, monkeypatch, more
):
    parts = ("augment.flip=0.5", "mixup=0.5", "layer_decay=0.8", "refresh=true")
    overrides = (*resnet, *(f"finetune.{each}" for each in parts), more)
    unbroken, folder, honest = train(*overrides).folder, tmp_path / "stopped", Job.fit

    def fit_or_stop(job, *more, **named):
        if job.order.round == 2:
            raise KeyboardInterrupt
        return honest(job, *more, **named)

    with monkeypatch.context() as patch:
        patch.setattr(Job, "fit", fit_or_stop)
        with pytest.raises(KeyboardInterrupt):
            fedltf.run(*TINY, *overrides, f"output_dir={folder}")

    fedltf.resume(folder)

    assert same_weights(weights_of(folder), weights_of(unbroken))


def test_a_frozen_backbone_is_stored_once_and_serves_a_resume(train, resnet, tmp_path, monkeypatch):
    def size(file):
        return sum(each.numel() for each in load_file(file).values())

    def stored(folder):
        whole = size(tmp_path / "backbone/model.safetensors")
        files = {file.stat().st_ino: file for file in folder.rglob("*.safetensors")}.values()
        return sum(0.7 < size(file) / whole < 1.3 for file in files)

    def save_and_stop(*arguments):
        save(*arguments)
        if stored(folder):
            raise KeyboardInterrupt

    overrides, folder, save = (*resnet, "finetune.rounds=0"), tmp_path / "stopped", Checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            fedltf.run(*TINY, *overrides, f"output_dir={folder}")
    assert stored(folder) == 1

    fedltf.resume(folder)

    assert stored(folder) == 1
    assert same_weights(weights_of(folder), weights_of(train(*overrides).folder))


@pytest.mark.parametrize(("stage1", "are_kept"), [(0, True), (1, False)])
def test_a_student_keeps_pretrained_statistics_unless_stage_1_has_renewed_them(
    train, resnet, stage1, are_kept
):
    run = train(*resnet[1:], "method=fedltf", f"pretrain.rounds={stage1}").folder

    teacher, student = load_file(RunFolder(run).phase_model("probe")), weights_of(run)
    changed = {name for name in student if not torch.equal(teacher[name], student[name])}
    assert any("conv" in name for name in changed)
    assert any("running_mean" in name for name in changed) != are_kept


def test_the_posterior_of_a_step_has_the_gradient_of_the_forward_correction():
    torch.manual_seed(0)
    logits, labels = torch.randn(9, 4, requires_grad=True), torch.randint(4, (9,))
    matrix = torch.randn(4, 4).softmax(dim=1)
    distilled = cross_entropy(logits, posterior(logits.detach(), labels[:, None], matrix))
    corrected = forward_corrected_loss(logits, labels, matrix).mean()
    assert torch.allclose(*(grad(each, logits)[0] for each in (distilled, corrected)), atol=1e-6)


@pytest.mark.parametrize("balanced", [False, True])
def test_a_refresh_leaves_a_probe_with_a_rare_class_the_teacher(tmp_path, balanced):
    root = make_classes(make_classes(tmp_path / "images", 30, kinds=["bag"]), 5, kinds=["boot"])
    data = ("data=folder", f"data.path={root}", "partition.sites=1", "federation.min_images=1")
    folders = (f"output_dir={tmp_path / str(number)}" for number in range(3))

    def weights(*overrides):
        shared = (*QUICK, SMALL[0], *data, "data.image_size=8", f"probe.balance={balanced}")
        return weights_of(fedltf.run(*shared, *overrides, next(folders)).folder)

    refreshed = weights("finetune.refresh=true")
    assert same_weights(refreshed, weights()) == balanced
    assert same_weights(refreshed, weights("finetune.alpha=1", "finetune.beta=0")) != balanced


def test_only_the_backbone_that_it_was_tuned_for_gets_the_high_rate(train, resnet):
    def rate(*overrides):
        return settings_for("method=fedltf_plus", *overrides).phases["finetune"].lr

    assert rate("model=pretrained") == 1e-3
    for prefix in ("timm/", "", "hf-hub:timm/"):
        assert rate("model=pretrained", f"model.name={prefix}resnet18.a1_in1k") == 1e-3
    assert rate("model=pretrained", "model.name=facebook/dinov2-small") == 3e-5
    assert rate(f"model.from={train(*resnet, 'finetune.rounds=0').folder}") == 3e-5


@pytest.mark.parametrize(
    ("kind", "message"), [("test_resnet", "has 4 blocks"), ("ViT", "this backbone is a ViTModel")]
)
def test_a_cut_that_cannot_be_made_is_refused_before_the_run(train, tmp_path, kind, message):
    with pytest.raises(fedltf.SettingsError, match=message):
        train(*saved(kind, tmp_path / "backbone"), "finetune.blocks=5")
    assert not (tmp_path / "run-0").exists()
