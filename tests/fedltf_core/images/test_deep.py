"""Images of over 8 bits, of signed integers and of floats, however they are laid out."""

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedltf_core.data.user_data.preprocessing import (
    choose_preprocessing,
    combined_stats,
    contrast_warnings,
)
from fedltf_core.images.decoding import UnreadableImageError, decode, describe
from fedltf_core.images.preprocessing import ImageStats
from fedltf_core.settings.groups import DataSettings
from tests.support.image_files import furthest, save_tiff, shown
from tests.support.user_data import noise, save

GREY, RGB = noise((20, 20)), noise((20, 20, 3))
GREY[0, :2] = RGB[0, :2, 0] = 0, 255
# For each type, the values that are black and white.
ENDS = {
    "u2": (0, 4095),
    "u4": (0, 65535),
    "i1": (-120, 120),
    "i2": (-1000, 3000),
    "i4": (0, 4095),
    "f2": (0, 1),
    "f4": (-1, 1),
    "f8": (290, 310),
}


def deepened(levels, dtype, ends=None):
    black, white = ends or ENDS[dtype]
    values = black + levels / 255 * (white - black)
    return (values if dtype[0] == "f" else values.round()).astype(dtype)


def as_trained(*files, **named):
    """Decode as a run on these files would. Returns the first, and the run's warnings."""
    stats = [describe(file).stats for file in files]
    data = DataSettings(type="folder", **named)
    preprocessing = choose_preprocessing(data, combined_stats(stats))
    images = np.stack([decode(file, preprocessing) for file in files])
    return images[0].transpose(1, 2, 0).squeeze(), contrast_warnings(images, stats, preprocessing)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    dtype=st.sampled_from(list(ENDS)),
    colour=st.booleans(),
    alpha=st.booleans(),
    planar=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "byteorder": st.sampled_from("<>"),
            "compression": st.sampled_from([None, "lzw", "zlib", "packbits", "zstd"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_every_layout_of_a_deep_tiff_gives_its_picture(
    tmp_path_factory, dtype, colour, alpha, planar, options
):
    picture = RGB if colour else GREY
    values = deepened(picture, dtype)
    if alpha and dtype != "i1":
        values = np.dstack([values, np.full(GREY.shape, 1 if dtype[0] == "f" else 4095, dtype)])
        options["extrasamples"] = ["unassalpha"]
    if planar and values.ndim == 3:
        values, options["planarconfig"] = np.moveaxis(values, 2, 0), "separate"
    file = tmp_path_factory.getbasetemp() / "layout"
    save_tiff(file, values, photometric="rgb" if colour else "minisblack", **options)

    found, warnings = as_trained(file)

    assert (furthest(found, picture) <= 1, warnings) == (True, [])


@pytest.mark.parametrize("opaque", [4095, 65535])
@pytest.mark.parametrize("picture", [GREY, RGB], ids=["grey", "colour"])
def test_twelve_bits_with_alpha_keep_their_brightness(tmp_path, picture, opaque):
    alpha, expected = np.full(GREY.shape, opaque, "u2"), picture.copy()
    alpha[-1], expected[-1] = 0, 255
    values = np.dstack([deepened(picture, "u2"), alpha])
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(values))
    assert np.array_equal(as_trained(tmp_path / "a.png")[0], expected)


@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"bigtiff": True}])
def test_8_bit_planar_grey_keeps_its_alpha(tmp_path, options):
    planes = np.stack([GREY, GREY.T])
    layout = {"photometric": "minisblack", "planarconfig": "separate", "byteorder": ">"}
    file = save_tiff(tmp_path / "a", planes, extrasamples=["unassalpha"], **layout, **options)
    assert np.array_equal(as_trained(file)[0], shown(Image.fromarray(np.dstack(planes)), 20))


def test_premultiplied_alpha_is_put_on_white(tmp_path):
    half = np.dstack([np.full((8, 8), 0.2, "f4"), np.full((8, 8), 0.6, "f4")])
    file = save_tiff(tmp_path / "a", half, photometric="minisblack", extrasamples=["assocalpha"])
    assert (shown(file) == 51 + 102).all()


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize(("picture", "dtype"), [(GREY, "u2"), (RGB, "u2"), (GREY, "i2")])
def test_deep_jpeg_2000_keeps_its_values(tmp_path, picture, dtype, bits):
    values = deepened(picture, dtype, (-1000, 2000) if dtype == "i2" else None)
    (tmp_path / "a").write_bytes(imagecodecs.jpeg2k_encode(values, bitspersample=bits))
    assert np.array_equal(as_trained(tmp_path / "a")[0], picture)


@pytest.mark.parametrize("ends", [(0, 1e-3), (0, 255), (-7, -2), (0, 3e7), (1e6, 1e6 + 2)])
def test_floats_of_any_range_share_one_scale(tmp_path, ends):
    dim = save_tiff(tmp_path / "dim", deepened(GREY // 2, "f8", ends))
    bright = save_tiff(tmp_path / "bright", deepened(GREY, "f8", ends))
    assert furthest(as_trained(dim, bright)[0], GREY // 2) <= 1


def test_floats_a_little_over_1_are_not_black(tmp_path):
    values = deepened(GREY, "f4", (0, 1))
    values[0, 1] = 1.02
    file = save_tiff(tmp_path / "a", values)
    assert np.array_equal(as_trained(file)[0], GREY)
    assert np.array_equal(shown(file, 20), GREY)  # For a model that knows no range.
    assert np.array_equal(shown(Image.open(file), 20), GREY)


@pytest.mark.parametrize("mark", [np.nan, np.inf, -3.4e38, 9999])
def test_pixels_without_data_are_black_and_set_no_range(tmp_path, mark):
    values, expected = deepened(GREY, "f4", (10, 30)), GREY.copy()
    values[5], expected[5] = mark, 0
    file = save_tiff(tmp_path / "a", values, extratags=[(42113, "s", 0, "9999")])
    assert np.array_equal(as_trained(file)[0], expected)


def test_a_far_value_is_warned_of_and_a_named_range_mends_it(tmp_path):
    values = deepened(GREY, "f4", (0, 20))
    values[0, 1] = 1e6
    file = save_tiff(tmp_path / "a", values)

    assert "data.float_range" in as_trained(file)[1][0]
    for named in ({"float_range": "0,20"}, {"white_level": 20}):
        found, warnings = as_trained(file, **named)
        assert (np.array_equal(found, GREY), warnings) == (True, [])


def test_a_deep_tiff_is_turned_and_its_white_zero_is_white(tmp_path):
    values = np.rot90(deepened(255 - GREY, "f4"))
    file = save_tiff(tmp_path / "a", values, photometric="miniswhite", extratags=[(274, 3, 1, 6)])
    assert np.array_equal(as_trained(file)[0], GREY)


def test_a_window_applies_to_deep_grey_and_a_useless_one_is_warned_of(tmp_path):
    values = GREY.astype("i2") - 600
    file = save_tiff(tmp_path / "ct", values)

    found, warnings = as_trained(file, window="-472,256")

    assert (np.array_equal(found, GREY), warnings) == (True, [])
    assert np.array_equal(shown(values, 20, window=(-472, 256)), GREY)
    assert "nearly blank in data.window=40,400" in as_trained(file, window="40,400")[1][0]
    assert "changes nothing" in as_trained(save(tmp_path / "a.png", GREY), window="40,400")[1][0]


def test_an_array_is_scaled_as_its_file_is(tmp_path):
    values = deepened(GREY, "f8")
    assert np.array_equal(shown(values, 20, float_range=ENDS["f8"]), GREY)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-(2.0**90), 2.0**90, width=32), min_size=1, max_size=4))
def test_a_sites_range_is_close_around_its_values(values):
    def combined(*ranges):
        return combined_stats([ImageStats(8, False, 0, each) for each in ranges]).float_range

    low, high = min(values), max(values)
    black, white = combined(*((each, each) for each in values))

    slack = 0.1 * (white - black)
    assert black - slack <= low <= high <= white + slack
    assert black < white
    assert low == high or high - low >= (white - black) / 2


@pytest.mark.parametrize(
    ("values", "options", "problem"),
    [
        (noise((8, 8, 5)), {"planarconfig": "contig"}, "its 5 channels are not marked as RGB"),
        (noise((2, 8, 8), dtype="u2"), {"planarconfig": "separate"}, "its 2 channels"),
        (np.ones((8, 8), "c8"), {}, "complex64 values is not supported"),
        (noise((8, 8, 3), dtype="u2"), {"photometric": "cielab"}, "CIELAB is not supported"),
        (noise((4, 16, 16)), {"volumetric": True, "tile": (4, 16, 16)}, "it is a volume"),
        (np.full((8, 8), np.nan, "f4"), {}, "none of its pixels holds a number"),
        (deepened(GREY, "f8"), {}, "run from 290 to 310.*data.float_range"),
        (deepened(GREY, "i2"), {}, "run from -1000 to 3000"),
    ],
)
def test_what_cannot_be_shown_faithfully_is_refused_by_name(tmp_path, values, options, problem):
    file = save_tiff(tmp_path / "a.tif", values, **({"photometric": "minisblack"} | options))
    with pytest.raises(UnreadableImageError, match=problem):
        shown(file)
