"""Words add up to the sum of the values, or a site refuses to encode them."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedltf_core.privacy.sum_layout import (
    NotFiniteError,
    decode_narrow,
    decode_wide,
    encode_narrow,
    encode_wide,
    wide_range,
)

EDGE = float(np.nextafter(np.float32(8), np.float32(0)))


@given(st.data(), st.lists(st.integers(1, 10**6), min_size=1, max_size=50))
def test_narrow_words_give_the_weighted_mean_within_rounding(data, images):
    values = data.draw(arrays(np.float32, (len(images), 3), elements=st.floats(-4, 4, width=32)))
    weights = np.array(images) / sum(images)

    words = [encode_narrow(row, float(weight)) for row, weight in zip(values, weights, strict=True)]

    error = decode_narrow(np.sum(words, axis=0, dtype=np.uint32)) - weights @ values
    # Half a step of 2⁻²⁸ for each site, and float32's rounding of each weight and product.
    assert np.all(abs(error) <= len(images) * 2.0**-29 + 2.0**-23 * (weights @ abs(values)))


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=200), st.sampled_from([EDGE, -EDGE]))
def test_at_the_edge_of_the_narrow_range_a_sum_is_right_or_refused(images, value):
    try:
        words = [encode_narrow(np.float32([value]), count / sum(images)) for count in images]
    except OverflowError:
        return
    assert decode_narrow(np.sum(words, axis=0, dtype=np.uint32)) == pytest.approx(value, abs=1e-5)


def test_rounding_up_at_every_site_cannot_wrap_the_sum():
    # Each third of this rounds to 715,827,883, and three of those are above 2³¹ - 1.
    with pytest.raises(OverflowError):
        encode_narrow(np.array([8 - 1e-12]), 1 / 3)


@given(st.data(), st.integers(1, 70))
def test_wide_words_give_the_sum_over_their_whole_range(data, sites):
    limit = wide_range(sites)
    inside = st.floats(-limit, limit, exclude_min=True, exclude_max=True)
    values = data.draw(arrays(np.float64, (sites, 3), elements=inside))

    total = np.sum([encode_wide(row, sites) for row in values], axis=0, dtype=np.uint64)

    exact = [math.fsum(column) for column in values.T]
    assert decode_wide(total, sites) == pytest.approx(exact, rel=1e-14, abs=sites * 1e-15)


def test_wide_words_keep_a_tiny_value_beside_a_huge_one():
    total = 50 * encode_wide(np.array([1e15, 1e-12]), 50)

    assert decode_wide(total, 50) == pytest.approx([5e16, 5e-11], rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (math.nan, NotFiniteError),
        (-math.inf, NotFiniteError),
        (2.0**60, OverflowError),
        (-1e300, OverflowError),
    ],
)
def test_values_that_do_not_fit_are_refused(value, error):
    with pytest.raises(error):
        encode_narrow(np.array([0, value]), 0.5)
    with pytest.raises(error):
        encode_wide(np.array([0, value]), 3)
