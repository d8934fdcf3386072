"""DICOM files: pydicom's own samples, and each transform on values worked out by hand."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import dcmread, uid
from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_windowing, get_decoder

from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.images.decoding import UnreadableImageError, describe
from fedltf_core.images.formats import images_under
from tests.support.image_files import furthest, item, save_dicom, shown
from tests.support.user_data import noise

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"  # These come with the package.
CR, CT = "dicomdirtests/77654033/CR1/6154", "dicomdirtests/77654033/CT2/17106"


def reference(file):
    """Render the first frame with pydicom's own transforms, which the reader does not use."""
    dataset = dcmread(file)
    stored = dataset.pixel_array[0] if dataset.get("NumberOfFrames", 1) > 1 else dataset.pixel_array
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(stored, dataset) / 65535
    if dataset.SamplesPerPixel == 3:
        return stored / (2**dataset.BitsStored - 1)
    values = apply_modality_lut(stored, dataset)
    black, white = values.min(), values.max()
    if "WindowWidth" in dataset:
        black, white = apply_windowing(np.array([-1e9, 1e9]), dataset)
        values = apply_windowing(values, dataset)
    shares = (values - black) / (white - black)
    return 1 - shares if dataset.PhotometricInterpretation == "MONOCHROME1" else shares


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small.dcm", CT, CR, "MR_small.dcm", "MR_small_bigendian.dcm", "MR_small_RLE.dcm"),
        *("MR_small_implicit.dcm", "MR_small_jp2klossless.dcm", "examples_palette.dcm"),
        *("SC_rgb_rle.dcm", "SC_rgb_rle_16bit_2frame.dcm", "SC_rgb_jpeg_dcmtk.dcm"),
        *("SC_ybr_full_422_uncompressed.dcm", "examples_overlay.dcm"),
    ],
)
def test_pydicoms_samples_match_a_reference_rendering(name):
    expected = Image.fromarray((255 * reference(SAMPLES / name)).round().astype(np.uint8))
    side = max(expected.size)  # Padded to this, no pixel is resampled.

    found = shown(SAMPLES / name, side, 3, fit="pad")

    assert np.ptp(expected) > 40
    assert furthest(found, shown(expected, side, 3, fit="pad")) <= 2


@pytest.mark.parametrize(
    ("name", "problem"),
    [("MR_truncated.dcm", "a damaged DICOM file"), ("reportsi.dcm", "holds no image")],
)
def test_a_sample_without_a_whole_image_is_named(name, problem):
    with pytest.raises(UnreadableImageError, match=f"{name}.*{problem}"):
        shown(SAMPLES / name)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("MR_small_jpeg_ls_lossless.dcm", "JPEG-LS Lossless.*pip install pyjpegls"),
        ("SC_rgb_jpeg_gdcm.dcm", "JPEG Lossless.*pip install pylibjpeg pylibjpeg-libjpeg"),
        ("JPGExtended.dcm", "JPEG Extended.*pip install pylibjpeg pylibjpeg-libjpeg"),
    ],
)
def test_a_compression_names_its_plug_in(name, problem):
    syntax = dcmread(SAMPLES / name).file_meta.TransferSyntaxUID
    if set(get_decoder(syntax).available_plugins) - {"pillow"}:
        pytest.skip("The plug-in is installed.")
    with pytest.raises(UnreadableImageError, match=problem):
        describe(SAMPLES / name)


def test_without_the_extra_each_file_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UnreadableImageError, match=r"DICOM needs .*pip install '\.\[dicom\]'$"):
        describe(SAMPLES / "CT_small.dcm")


def table(first, bits, entries):
    lut = item()
    lut.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    lut.add_new("LUTData", "OW", np.array(entries, "<u2").tobytes())
    return [lut]


HOUNSFIELD = {"RescaleSlope": 2, "RescaleIntercept": -1000}
WINDOW = {"WindowCenter": 128, "WindowWidth": 256}  # From 0 to 255, as they are.
ENHANCED = {
    "SharedFunctionalGroupsSequence": [item(PixelValueTransformationSequence=[item(**HOUNSFIELD)])],
    "PerFrameFunctionalGroupsSequence": [item(FrameVOILUTSequence=[item(**WINDOW)])],
}
# The stored values, their type, the header, and the grey levels.
TRANSFORMS = {
    "twelve bits": ([0, 819, 2048], "u2", {"bits": 12}, [0, 51, 128]),
    "monochrome1": ([0, 819, 4095], "u2", {"bits": 12, "kind": "MONOCHROME1"}, [255, 204, 0]),
    "inverse twice": (
        [0, 51, 255],
        "u1",
        {"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
        [255, 204, 0],
    ),
    "inverse": ([0, 51, 255], "u1", {"PresentationLUTShape": "INVERSE"}, [255, 204, 0]),
    "signed": ([-100, -80, 0], "i2", {}, [0, 51, 255]),
    "padding": ([-2000, 0, 20, 100], "i2", {"PixelPaddingValue": -2000}, [0, 0, 51, 255]),
    "flat": ([7, 7], "i2", {}, [0, 0]),
    "rescale": ([0, 550, 900], "u2", HOUNSFIELD | WINDOW, [0, 100, 255]),
    "empty rescale": ([0, 100], "u2", {"RescaleSlope": None, **WINDOW}, [0, 100]),
    "enhanced": ([0, 550, 900], "u2", ENHANCED, [0, 100, 255]),
    "two windows": ([0, 100], "u2", {"WindowCenter": [128, 9], "WindowWidth": [256, 9]}, [0, 100]),
    "no width": ([0, 20, 100], "u2", {"WindowCenter": 0, "WindowWidth": 0}, [0, 51, 255]),
    "threshold": ([9, 10], "u2", {"WindowCenter": 10, "WindowWidth": 1}, [0, 255]),
    "exact": (
        [5, 7, 15],
        "u2",
        {"WindowCenter": 10, "WindowWidth": 10, "VOILUTFunction": "LINEAR_EXACT"},
        [0, 51, 255],
    ),
    # 255 / (1 + e) and 255 / (1 + 1 / e).
    "sigmoid": ([64, 192], "u2", {**WINDOW, "VOILUTFunction": "SIGMOID"}, [69, 186]),
    "modality table": (
        [0, 11, 99],
        "u2",
        {"ModalityLUTSequence": table(10, 16, [5, 60, 200]), **WINDOW},
        [5, 60, 200],
    ),
    "long table": (
        [-900, -100, 300, 900],
        "i2",
        {"VOILUTSequence": table(-500, 8, np.arange(1000) // 4), **WINDOW},
        [0, 100, 200, 249],
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_grey_transform(tmp_path, name):
    stored, dtype, header, levels = TRANSFORMS[name]
    values = np.tile(np.array(stored, dtype), (len(stored), 1))
    assert shown(save_dicom(tmp_path / "a", values, **header), len(stored))[0].tolist() == levels


@pytest.mark.parametrize(
    ("kind", "levels"), [("MONOCHROME2", [0, 100, 255]), ("MONOCHROME1", [255, 155, 0])]
)
def test_a_named_window_replaces_the_files_own_in_the_modalitys_units(tmp_path, kind, levels):
    values = np.tile(np.array([0, 300, 900], "u2"), (3, 1))  # -1000, -400 and 800 HU.
    file = save_dicom(tmp_path / "a", values, kind, **HOUNSFIELD, **WINDOW)
    assert shown(file, 3, window=(-372, 256))[0].tolist() == levels


def test_the_patient_and_the_frames_are_known_and_the_first_frame_is_read(tmp_path):
    frames = noise((3, 8, 8))
    file = str(save_dicom(tmp_path / "a", frames, PatientID=" P7 "))
    nameless = str(save_dicom(tmp_path / "b", frames[0], PatientID=""))

    first, again = (ImageCache(tmp_path / "cache").inspect([file, nameless]) for _ in range(2))

    assert first == again
    assert [(each.group, each.frames) for each in first.values()] == [("P7", 3), ("", 1)]
    assert np.array_equal(shown(file), frames[0])


@pytest.mark.parametrize("implicit", [True, False])
def test_files_are_found_without_a_suffix_or_a_preamble_and_the_index_is_not(tmp_path, implicit):
    dataset = dcmread(save_dicom(tmp_path / "1.2.840.5", noise((8, 8))))
    dataset.preamble, dataset.file_meta = None, pydicom.FileMetaDataset()
    pydicom.dcmwrite(tmp_path / "IM1", dataset, implicit_vr=implicit, little_endian=True)
    shutil.copy(SAMPLES / "dicomdirtests/DICOMDIR", tmp_path)
    (tmp_path / "README").write_text("Scans.")

    assert sorted(images_under(tmp_path)) == ["1.2.840.5", "IM1"]
    assert np.array_equal(shown(tmp_path / "IM1"), noise((8, 8)))


def test_an_unknown_compression_is_refused_by_name(tmp_path):
    dataset = dcmread(SAMPLES / "SC_rgb_rle.dcm")
    dataset.file_meta.TransferSyntaxUID = uid.MPEG2MPML
    dataset.save_as(tmp_path / "a")
    with pytest.raises(UnreadableImageError, match=r"MPEG2.* is not supported"):
        describe(tmp_path / "a")


def test_a_faulty_value_is_not_quoted(tmp_path):
    file = save_dicom(tmp_path / "a", noise((8, 8)), WindowCenter=12345678, WindowWidth=9)
    file.write_bytes(file.read_bytes().replace(b"12345678", b"Jane Roe"))
    with pytest.raises(UnreadableImageError) as caught:
        shown(file)
    assert caught.value.problem == "it is a damaged DICOM file"
