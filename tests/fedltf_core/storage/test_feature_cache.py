"""Frozen features are computed once, and whether they were changes no result."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import fedltf
from fedltf_core.data.user_data import cache as image_cache
from fedltf_core.errors import DataError
from fedltf_core.hardware import Hardware
from fedltf_core.models import ModelSpec
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec
from fedltf_core.storage.feature_cache import FeatureCache
from tests.support.backbones import timm_model
from tests.support.runs import same_weights, weights_of
from tests.support.user_data import QUICK, all_suspects, make_classes, write_table

PRETRAINED = PretrainedSpec("", "timm", "", 128, mean=(0.0,), std=(1.0,))
SPEC = ModelSpec("pretrained", 1, 8, ("a", "b"), pretrained=PRETRAINED)
CPU = Hardware(torch.device("cpu"), bf16=False)


class Backbone(torch.nn.Module):
    """Gives an image's level and its batch's size, as real rounding may depend on that."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def forward(self, pixels):
        levels = (255 * pixels[:, 0, 0, 0]).round()
        self.seen |= set(levels.int().tolist()) - {0}
        return torch.stack([levels, torch.full_like(levels, len(levels))], dim=1)


def ask(root, levels, spec=SPEC, weights="w", hardware=CPU):
    """Return the features of plain images, and the levels of those that had to be computed."""
    backbone, images = Backbone(), np.uint8(levels)[:, None, None, None].repeat(8, 2).repeat(8, 3)
    features = FeatureCache(root, spec).features(
        images,
        [f"digest{level}" for level in levels],
        backbone=lambda: backbone,
        weights_digest=weights,
        hardware=hardware,
    )
    return features.tolist(), backbone.seen


def test_only_new_images_are_computed_and_always_in_full_batches(tmp_path):
    assert ask(tmp_path, [3, 1, 3]) == ([[3, 16], [1, 16], [3, 16]], {1, 3})
    assert ask(tmp_path, range(1, 21)) == ([[n, 16] for n in range(1, 21)], {2, *range(4, 21)})


def test_the_classes_play_no_part(tmp_path):
    ask(tmp_path, [1])
    assert ask(tmp_path, [1], replace(SPEC, classes=("x", "y", "z")))[1] == set()


@pytest.mark.parametrize(
    "other",
    [
        {"weights": "other"},
        {"hardware": replace(CPU, bf16=True)},
        {"spec": replace(SPEC, fit="pad")},
        {"spec": replace(SPEC, window=(40, 400))},
        {"spec": replace(SPEC, pretrained=replace(PRETRAINED, input_size=160))},
        {"spec": replace(SPEC, pretrained=replace(PRETRAINED, mean=(0.5,)))},
    ],
)
def test_another_backbone_preprocessing_or_precision_has_its_own_features(tmp_path, other):
    ask(tmp_path, [1])
    assert ask(tmp_path, [1], **other)[1] == {1}


def test_the_sets_that_were_used_longest_ago_go(tmp_path):
    for weights in ("old", "used", *map(str, range(14)), "used", "new", "newer"):
        ask(tmp_path, [1], weights=weights)
    assert len(list(tmp_path.rglob("*.sqlite"))) == 16
    assert [ask(tmp_path, [1], weights=each)[1] for each in ("used", "old")] == [set(), {1}]


def test_a_damaged_file_is_made_again_and_an_unusable_folder_is_named(tmp_path):
    ask(tmp_path, [1])
    (file := next(tmp_path.rglob("*.sqlite"))).write_bytes(b"no database" * 100)
    assert ask(tmp_path, [1]) == ([[1, 16]], {1})
    with pytest.raises(DataError, match="point FEDLTF_CACHE at another"):
        ask(file, [1])


@pytest.mark.slow
def test_other_labels_decode_and_embed_nothing_and_give_what_an_empty_cache_gives(
    tmp_path, monkeypatch
):
    timm_model("test_resnet", tmp_path / "backbone")
    images, test = make_classes(tmp_path / "images", 12), make_classes(tmp_path / "test", 3, 20)
    job = (*QUICK, "method=fedltf_plus", "finetune.rounds=0", "federation.min_images=1")
    job += ("model=pretrained", f"model.name={tmp_path / 'backbone'}", "partition.sites=2")
    job += ("data=folder", f"data.path={images}", f"data.test={test}")
    rows = [{"path": "bag/scan1.png", "label": "boot"}]
    reviews = f"data.reviews={write_table(tmp_path / 'reviews.csv', rows)}"

    def run(name, cache, *more):
        monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / cache))
        return fedltf.run(*job, *more, f"output_dir={tmp_path / name}")

    first = run("first", "warm")
    (images / "boot/scan2.png").rename(images / "trouser/moved.png")
    cold, honest = run("cold", "empty", reviews), PretrainedBackbone.forward

    def only_blank(self, pixels):  # A blank image finds the number of features.
        assert not pixels.any()
        return honest(self, pixels)

    monkeypatch.setattr(PretrainedBackbone, "forward", only_blank)
    monkeypatch.setattr(image_cache, "decode", None)
    again = run("again", "warm", reviews)

    assert same_weights(weights_of(again.folder), weights_of(cold.folder))
    assert not same_weights(weights_of(again.folder), weights_of(first.folder))
    assert all_suspects(again.folder) == all_suspects(cold.folder)
    assert again.summary["per_class"] == cold.summary["per_class"]
