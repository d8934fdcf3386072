"""A pretrained backbone's images are resized with the filter of its own processor."""

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import fedltf
from fedltf.saved_model.data import dataset_for_model, settings_for_model
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.images.decoding import decode
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.models.pretrained.backbone import PretrainedBackbone, PretrainedSpec
from fedltf_core.models.pretrained.fetch import processor_interpolation
from fedltf_core.storage.model_file import read_model
from server_app.records.run_folder import RunFolder
from tests.support.backbones import timm_model, transformers_model
from tests.support.runs import TINY, same_weights, stopped, weights_of
from tests.support.user_data import QUICK, make_classes, noise, pictures, save

BICUBIC = Preprocessing(1, 48, interpolation="bicubic")


@pytest.fixture
def frozen(tmp_path):
    transformers_model("ViT", tmp_path / "backbone")
    model = ("model=pretrained", f"model.name={tmp_path / 'backbone'}")
    return ("method=fedltf_plus", "finetune.rounds=0", *model)


def by_pillow(pixels, side=48):
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))


@pytest.mark.parametrize(
    ("make", "name", "written", "expected"),
    [
        (timm_model, "test_resnet", "bicubic", "bicubic"),
        (timm_model, "test_resnet", "bilinear", "bilinear"),
        (transformers_model, "ViT", 3, "bicubic"),
        (transformers_model, "ViT", 2, "bilinear"),
        (transformers_model, "ViT", None, "bilinear"),
    ],
)
def test_the_filter_is_read_from_the_backbones_files(tmp_path, make, name, written, expected):
    make(name, tmp_path, written)
    assert processor_interpolation(str(tmp_path)) == expected


def test_the_decoder_and_the_backbone_both_enlarge_as_pillow_does():
    image = 64 + noise((12, 12), most=127)  # Mid-grey, so that Pillow clips nothing on its way.
    spec = PretrainedSpec("", "timm", "", 48, mean=(0.0,), std=(1.0,))
    backbone = PretrainedBackbone(spec, torch.nn.Identity(), interpolation="bicubic")

    enlarged = 255 * backbone(torch.tensor(image)[None, None] / 255)[0, 0]

    assert np.array_equal(decode(image, BICUBIC)[0], by_pillow(image))
    assert np.abs(enlarged.numpy() - by_pillow(image)).max() < 1.5  # Pillow rounds twice.


def test_the_cache_keeps_the_two_filters_apart(tmp_path):
    cache, image = ImageCache(tmp_path), pictures("boot")[0]
    file = str(save(tmp_path / "boot.png", image))

    bilinear, bicubic = (
        cache.pixels([(cache.inspect([file])[file].digest, file)], each)[np.array([0])][0, 0]
        for each in (Preprocessing(1, 48), BICUBIC)
    )

    assert np.array_equal(bicubic, by_pillow(image))
    assert not np.array_equal(bilinear, bicubic)


def test_training_predicting_and_evaluating_see_the_same_pixels(frozen, tmp_path):
    images = make_classes(tmp_path / "images", 8)
    data = ("data=folder", f"data.path={images}")
    folder = fedltf.run(
        *QUICK, *frozen, *data, "data.image_size=48", f"output_dir={tmp_path / 'run'}"
    ).folder
    spec, expected = read_model(folder)[1], by_pillow(pictures("bag")[0])
    named = settings_for_model(
        folder / "model.safetensors", data, spec, verb="evaluate", relevant=["data"]
    )

    trained = load_dataset(RunFolder(folder).read_settings().data)
    for dataset in (trained, dataset_for_model(named, spec.classes)):
        assert np.array_equal(dataset.train.images[np.array([0])][0, 0], expected)
    assert np.array_equal(decode(images / "bag/scan0.png", spec.preprocessing)[0], expected)
    assert spec.interpolation == "bicubic"


def test_a_run_that_began_in_version_1_stays_bilinear(frozen, tmp_path, monkeypatch):
    job = (*TINY, *frozen, "data.train_images=60", "model.interpolation=bilinear")
    folder = stopped(tmp_path / "run", monkeypatch, *job, before=1)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del config["model"]["interpolation"], config["data"]["interpolation"]
    (folder / "config.yaml").write_text(yaml.safe_dump({**config, "format_version": 1}))
    for checkpoint in folder.glob("checkpoints/round-*"):
        checkpoint.unlink()

    fedltf.resume(folder)

    whole = fedltf.run(*job, f"output_dir={tmp_path / 'whole'}").folder
    bicubic = fedltf.run(*job[:-1], f"output_dir={tmp_path / 'bicubic'}").folder
    assert same_weights(weights_of(folder), weights_of(whole))
    assert not same_weights(weights_of(folder), weights_of(bicubic))
    assert [read_model(x)[1].interpolation for x in (folder, bicubic)] == ["bilinear", "bicubic"]
