"""A transformers backbone gives the features that the library's own pipeline gives."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fedltf
from fedltf_core.errors import DataError
from fedltf_core.images.decoding import decode
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.models import ModelSpec, Network
from fedltf_core.models.pretrained.backbone import PretrainedBackbone
from fedltf_core.models.pretrained.fetch import fetch_pretrained, processor_interpolation
from fedltf_core.storage.model_file import read_model, save_model
from tests.support.backbones import MEAN, STD
from tests.support.runs import TINY

SIDE = 32
SQUARE = {"height": SIDE, "width": SIDE}
FROZEN = (*TINY, "method=fedltf_plus", "finetune.rounds=0", "model=pretrained")
_VIT = {
    "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16,
    "patch_size": 8,
}  # fmt: skip
NETWORKS = {
    "ViT": _VIT,
    "ViTMAE": _VIT,
    "ViTMSN": _VIT,
    "MobileViT": {
        "hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "num_attention_heads": 2,
    },
    "EfficientNet": {
        "kernel_sizes": [3], "in_channels": [32], "out_channels": [16], "strides": [2],
        "num_block_repeats": [1], "expand_ratios": [1], "width_coefficient": 0.25,
        "depth_coefficient": 1.0, "hidden_dim": 320,
    },
}  # fmt: skip


def saved(folder, kind, processor=None, *, channels=3, **options):
    """Write a tiny network and its processor, as the library does."""
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")
    network = transformers.AutoModel.from_config(
        config(image_size=SIDE, num_channels=channels, **NETWORKS[kind])
    )
    # With their first statistics, so many small layers would give every image the same features.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1
    network.train()(torch.rand(16, channels, SIDE, SIDE))
    network.save_pretrained(folder)
    build = getattr(transformers, f"{processor or kind}ImageProcessor")
    build(size=SQUARE, crop_size=SQUARE, **options).save_pretrained(folder)
    return str(folder)


def photo(side=SIDE):
    """Return smooth shapes, in which each channel has a level of its own."""
    coarse = np.random.default_rng(0).integers(100, size=(4, 4, 3)) + np.array([140, 80, 20])
    return Image.fromarray(coarse.astype(np.uint8)).resize((side, side))


def by_pipeline(name, image, *, pool=True, **model_kwargs):
    extract = transformers.pipeline("image-feature-extraction", name, model_kwargs=model_kwargs)
    if pool and extract.model.config.model_type == "vit":  # As its classifier pools.
        return extract(image, return_tensors=True)[:, 0]
    return extract(image, pool=pool, return_tensors=True)


def by_us(name, image, *, decoded_at=SIDE, channels=3):
    spec, weights = fetch_pretrained(name, None)
    interpolation = processor_interpolation(name)
    backbone = PretrainedBackbone(spec, interpolation=interpolation).eval()
    backbone.load_state_dict(weights)
    pixels = decode(image, Preprocessing(channels, decoded_at, interpolation=interpolation))
    with torch.no_grad():
        return backbone(torch.tensor(pixels)[None] / 255)


def assert_same(ours, theirs):
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MobileViT", {}),
        ("MobileViT", {"do_flip_channel_order": False}),
        ("EfficientNet", {"image_mean": MEAN, "image_std": STD}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 2 / 255, "include_top": False}),
        ("ViT", {"do_normalize": False}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
        ("ViT", {"image_mean": 0.3, "image_std": 0.2}),
    ],
)
def test_the_features_are_those_of_the_librarys_pipeline(tmp_path, kind, options):
    name = saved(tmp_path, kind, **options)
    assert_same(by_us(name, photo()), by_pipeline(name, photo()))


def test_a_processor_inside_processor_config_json_wins(tmp_path):
    name = saved(tmp_path, "ViT")
    older = json.loads((tmp_path / "preprocessor_config.json").read_text())
    nested = {"image_processor": older | {"image_mean": MEAN, "image_std": STD, "resample": 3}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))

    spec = fetch_pretrained(name, None)[0]

    assert (spec.mean, spec.std, processor_interpolation(name)) == (MEAN, STD, "bicubic")
    assert_same(by_us(name, photo()), by_pipeline(name, photo()))


def test_what_the_files_leave_out_is_the_default_of_the_processors_class(tmp_path):
    name = saved(tmp_path, "ViT")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": SIDE}))
    assert fetch_pretrained(name, None)[0].mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(("side", "decoded_at"), [(96, SIDE), (12, 12)])
def test_a_processor_that_takes_the_nearest_pixel_is_followed(tmp_path, side, decoded_at):
    name, image = saved(tmp_path, "EfficientNet", resample=0), photo(side)
    assert_same(by_us(name, image, decoded_at=decoded_at), by_pipeline(name, image))


def test_a_grey_network_gets_one_channel(tmp_path):
    name = saved(tmp_path, "ViT", channels=1, image_mean=[0.2], image_std=[0.3])
    image = photo().convert("L")
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 0]
    assert_same(by_us(name, image, channels=1), theirs)


@pytest.mark.parametrize("kind", ["ViT", "ViTMSN"])
def test_a_vit_gives_what_its_classifier_is_given(tmp_path, kind):
    name, given = saved(tmp_path, kind, "ViT"), []
    network = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    network.classifier.register_forward_pre_hook(lambda _, inputs: given.extend(inputs))
    network(**transformers.AutoImageProcessor.from_pretrained(name)(photo(), return_tensors="pt"))

    assert_same(by_us(name, photo()), given[0])


def test_vit_mae_sees_every_patch_and_draws_nothing(tmp_path):
    name = saved(tmp_path, "ViTMAE", "ViT")
    tokens = by_pipeline(name, photo(), pool=False, mask_ratio=0.0)

    first, second = by_us(name, photo()), by_us(name, photo())

    assert tokens.shape[1] == 1 + (SIDE // 8) ** 2
    assert_same(first, tokens.mean(dim=1))
    assert torch.equal(first, second)


def test_a_model_file_keeps_the_channel_order_and_says_that_it_is_version_2(tmp_path):
    name = saved(tmp_path / "backbone", "MobileViT", resample=2)
    described, weights = fetch_pretrained(name, None)
    spec = ModelSpec("pretrained", 3, SIDE, ("a", "b"), pretrained=described)
    (network := Network(spec)).backbone.load_state_dict(weights)
    save_model(file := tmp_path / "model.safetensors", network, spec)

    pixels = torch.tensor(decode(photo(), spec.preprocessing))[None] / 255

    assert_same(read_model(file)[0].backbone(pixels), by_pipeline(name, photo()))
    assert read_model(file)[1].pretrained.bgr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not a valid JSON"),
        (
            '{"image_processor_type": "ImageGPTImageProcessor", "clusters": [[0, 0, 0]]}',
            "ImageGPTImageProcessor does not give one plain image",
        ),
        ('{"rescale_factor": 0, "do_normalize": false}', "does more than scale and shift"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(tmp_path, content, cause):
    name = saved(tmp_path, "ViT")
    (tmp_path / "preprocessor_config.json").write_text(content)
    with pytest.raises(DataError, match=cause):
        fetch_pretrained(name, None)


@pytest.mark.slow
def test_a_backbone_without_a_processor_is_warned_of(tmp_path):
    name = saved(tmp_path / "backbone", "ViT")
    (tmp_path / "backbone/preprocessor_config.json").unlink()
    summary = fedltf.run(*FROZEN, f"model.name={name}", f"output_dir={tmp_path / 'run'}").summary
    assert any("has no image processor" in warning for warning in summary["warnings"])
