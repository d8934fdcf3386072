"""A stopped run and a stored model get the files and the pixels that they began with."""

import hashlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import fedltf
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.images.decoding import decode
from fedltf_core.images.files import images_under
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.image_files import save_dicom, save_tiff
from tests.support.runs import ROOT
from tests.support.user_data import pictures, save

RAMP = (np.arange(8 * 8 * 3).reshape(8, 8, 3) * 21).astype("u2")
# The peak, and a hash of the pixels, as the first release gave them.
FIRST_RELEASE = {
    "DICOMDIR": "DICOM",
    "IM1": "DICOM",
    "a.avif": "AVIF",
    "a.dcm.bak": "DICOM",
    "alpha.png": (0, "073b3ae9"),
    "colour.tif": (4095, "adf47558"),
    "double.tif": "it",
    "float.tif": (1, "5d89f056"),
    "planar.tif": (0, "a82d88cf"),
    "signed.tif": (2969, "7f449e07"),
}
OLD = Preprocessing(3, 8, white_level=4095, decoder_version=1)


def write_files(folder):
    save_tiff(folder / "float.tif", RAMP[..., 0].astype("f4") / 3900)
    save_tiff(folder / "signed.tif", RAMP[..., 0].astype("i2") - 1000)
    save_tiff(folder / "planar.tif", RAMP.T, photometric="rgb", planarconfig="separate")
    save_tiff(folder / "colour.tif", RAMP, photometric="rgb")
    save_tiff(folder / "double.tif", RAMP[..., 0].astype("f8"))
    save_tiff(folder / "bigtiff", RAMP[..., 0], bigtiff=True)
    (folder / "alpha.png").write_bytes(imagecodecs.png_encode(RAMP[..., :2].copy()))
    for name in ("IM1", "DICOMDIR", "a.dcm.bak"):
        save_dicom(folder / name, RAMP[..., 0].copy())
    for name in ("a.avif", "a.j2k"):
        save(folder / name, RAMP.astype("u1"))


def test_version_1_finds_refuses_and_misreads_what_the_first_release_did(tmp_path):
    write_files(folder := tmp_path / "images")
    cache, names = ImageCache(tmp_path / "cache"), list(images_under(folder, reader_version=1))
    files = [str(folder / name) for name in names]
    later = cache.inspect(files)  # What version 2 has cached must not be taken for version 1's.
    cache.store({later[file].digest: file for file in files}, Preprocessing(3, 8, white_level=4095))

    def outcome(file, info):
        if isinstance(info, str):
            return info.split()[0]
        (stored,) = cache.restore({info.digest: file}, OLD).values()
        pixels = cache.pixels([stored.slot], OLD)[np.arange(1)]
        return info.stats.peak, hashlib.sha256(pixels).hexdigest()[:8]

    inspected = cache.inspect(files, reader_version=1)
    with pytest.warns(UserWarning, match="misreads") as caught:
        found = {
            name: outcome(file, inspected[file]) for name, file in zip(names, files, strict=True)
        }

    assert found == FIRST_RELEASE
    assert len(caught) == 3  # The floats, the planes and the alpha.


def test_a_stored_model_keeps_its_decoder_and_reads_the_later_formats_too(tmp_path):
    model, boot = fedltf.load_model(ROOT / "tests/stored/v1"), pictures("boot")[0]
    later = [save_dicom(tmp_path / "a", boot), save(tmp_path / "b.jp2", boot)]
    floats = save_tiff(tmp_path / "c.tif", boot.astype("f4") / 250)

    assert np.allclose(model.predict_proba(later), model.predict_proba([boot, boot]))
    with pytest.warns(UserWarning, match="Train again"):
        found = model.predict_proba([floats, Image.open(floats)])
    black = (boot / 250).round().astype("u1")
    assert np.allclose(found, model.predict_proba([black, black]))
    assert decode(floats, Preprocessing(1, 28)).max() == 255


def test_the_text_that_stage_1_hashes_grows_only_with_what_is_new():
    text = "Preprocessing(channels=1, image_size=28, fit='stretch', white_level=None"
    assert repr(Preprocessing(1, 28, interpolation="bicubic")) == f"{text})"
    assert repr(Preprocessing(1, 28, window=(4.0, 9.0))) == f"{text}, window=(4.0, 9.0))"
