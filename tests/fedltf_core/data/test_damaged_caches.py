"""What a cache has lost is made again, and never trained on."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import fedltf
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.table.cells import unpack
from fedltf_core.errors import ChangedDataError
from tests.support.runs import same_weights, settings_for, weights_of
from tests.support.user_data import QUICK, make_classes


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDLTF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def zero_the_pixels(cache):
    (file,) = cache.glob("images/*/*.uint8")
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))


@pytest.mark.slow
def test_zeroed_pixels_and_features_give_the_same_model(cache, tmp_path):
    def trained(name):
        frozen = ("model=wavelet_cnn", "finetune.rounds=0", f"output_dir={tmp_path / name}")
        return weights_of(fedltf.train(images, *QUICK, *frozen, quiet=True).folder)

    images = make_classes(tmp_path / "images")
    first = trained("first")
    zero_the_pixels(cache)
    files = list(cache.glob("features/*/*.sqlite"))
    assert files
    for file in files:
        with closing(sqlite3.connect(file)) as table, table:
            table.execute("UPDATE features SET vector = zeroblob(length(vector))")

    assert same_weights(trained("second"), first)


def test_damaged_pixels_are_not_replaced_from_a_file_that_has_changed(cache, tmp_path):
    root = make_classes(tmp_path / "images", 2)
    plain = ("data.look_alikes=false", "data.near_duplicates=false")
    train = load_dataset(settings_for("data=folder", f"data.path={root}", *plain).data).train
    zero_the_pixels(cache)
    Path(train.files[0]).write_bytes(Path(train.files[1]).read_bytes())

    assert train.images[np.array([1])].any()
    with pytest.raises(ChangedDataError):
        train.images[np.array([0])]


def test_a_damaged_unpacked_image_is_unpacked_again(cache, tmp_path):
    (table := tmp_path / "table").touch()
    (file,) = unpack(table, 0, lambda: iter([b"image"]), 1, cache)
    Path(file).write_bytes(bytes(5))

    unpack(table, 0, lambda: iter([b"image"]), 1, cache)

    assert Path(file).read_bytes() == b"image"
