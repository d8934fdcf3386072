import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedltf_core.privacy import bounded_sums
from fedltf_core.privacy.releases import CENTRE, RELEASES, SUMS, VOTES


def anything(*shape):
    """NaN, infinity and the largest and smallest numbers, among ordinary ones."""
    elements = st.floats(-4, 4, width=32) | st.floats(width=32)
    return arrays(np.float32, shape, elements=elements).map(torch.from_numpy)


def all_sums(features, labels, groups, centre, weight, bias):
    return {
        CENTRE: bounded_sums.centre_sums(features, groups),
        SUMS: bounded_sums.ridge_sums(features, labels, groups, centre, 2),
        VOTES: bounded_sums.vote_sums(features, labels, groups, weight, bias),
    }


def numbers(most):
    return arrays(np.int64, 8, elements=st.integers(0, most)).map(torch.from_numpy)


@given(
    anything(8, 3), numbers(1), numbers(3), anything(3), anything(2, 3), anything(2), st.booleans()
)
def test_a_whole_group_or_one_image_moves_each_statistic_by_at_most_one_whatever_the_order_holds(
    features, labels, groups, centre, weight, bias, whole
):
    others = groups != groups[0] if whole else torch.arange(8) > 0
    before, after = (
        all_sums(features[rows], labels[rows], groups[rows], centre, weight, bias)
        for rows in (others, slice(None))
    )

    for task, shares in RELEASES.items():
        assert {n: x.shape for n, x in after[task].items()} == bounded_sums.shapes(task, 3, 2)
        assert after[task].keys() == shares.keys()
        for name in shares:
            assert np.linalg.norm(after[task][name] - before[task][name]) <= 1


def test_an_ordinary_image_uses_the_whole_bound():
    features, labels = torch.tensor([[4.0, 5.0]]), torch.tensor([1])

    sums = bounded_sums.ridge_sums(features, labels, labels, torch.ones(2), 2)

    # Centred it is (3, 4), and so (0.6, 0.8) at length 1.
    assert sums["by_label"] == pytest.approx(np.array([[0, 0.6], [0, 0.8]]), abs=1e-5)
    assert sums["products"] == pytest.approx([0.36, 0.48 * math.sqrt(2), 0.64], abs=1e-5)
    assert bounded_sums.unpacked_products(sums["products"], 2).numpy() == pytest.approx(
        np.array([[0.36, 0.48], [0.48, 0.64]]), abs=1e-5
    )


def test_a_vote_is_the_squared_margin_up_to_one():
    features, labels = torch.tensor([[1.5, 0.0], [0.0, 30.0]]), torch.tensor([1, 1])

    votes = bounded_sums.vote_sums(features, labels, torch.arange(2), torch.eye(2), torch.zeros(2))[
        "votes"
    ]

    assert votes == pytest.approx(np.array([[0, 0.25], [0, 1]]), abs=1e-5)


def test_a_centre_whose_squares_underflow_cannot_stretch_an_images_term():
    centre = torch.tensor([2.3e-162, *[1.5e-162] * 511], dtype=torch.float64)
    sums = bounded_sums.ridge_sums(torch.zeros(1, 512), *[torch.tensor([0])] * 2, centre, 2)
    assert max(np.linalg.norm(values) for values in sums.values()) <= 1
