"""Netpbm files, and TIFF whose pages are channels."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.images.decoding import UnreadableImageError, decode, describe
from fedltf_core.images.preprocessing import Preprocessing
from tests.support.user_data import noise

EIGHT_BITS = Preprocessing(3, 8, white_level=255)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("channels") / "image"


@given(st.sampled_from("2356"), st.sampled_from([255, 1023, 65535]), st.integers(0, 99))
def test_netpbm_is_scaled_by_its_own_highest_value(file, kind, most, seed):
    values = noise((8, 8, 3 if kind in "36" else 1), seed, np.uint16, most)
    text = " ".join(map(str, values.ravel())).encode()
    binary = values.astype(">u2" if most > 255 else "u1").tobytes()
    file.write_bytes(
        f"P{kind}\n# a remark\n8 8\n{most}\n".encode() + (text if kind in "23" else binary)
    )

    pixels = decode(file, Preprocessing(3, 8)).transpose(1, 2, 0)

    assert np.abs(pixels - values / most * 255).max() <= 1


@given(
    st.sampled_from([{"imagej": True}, {"ome": True}, {}]),
    st.sampled_from([np.uint8, np.uint16]),
    st.integers(2, 3),
    st.integers(1, 2),
)
def test_pages_that_are_channels_become_red_green_and_blue(file, form, dtype, channels, slices):
    stack = noise((slices, channels, 8, 8), dtype=dtype)
    tifffile.imwrite(file, stack, photometric="minisblack", metadata={"axes": "ZCYX"}, **form)

    pixels, described = decode(file, EIGHT_BITS), describe(file)

    assert np.array_equal(pixels[:channels], stack[0])
    assert not pixels[channels:].any()
    assert (described.stats.colour, described.frames) == (True, slices)


def test_too_many_channels_or_pixels_are_refused_by_name(file):
    tifffile.imwrite(file, noise((5, 8, 8)), imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(UnreadableImageError, match="its pages are 5 channels"):
        describe(file)
    file.write_bytes(b"P5 99999 99999 255 ")
    with pytest.raises(UnreadableImageError, match="which is the limit"):
        describe(file)
