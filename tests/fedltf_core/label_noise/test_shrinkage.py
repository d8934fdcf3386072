"""Shrinking the pairs of T, and keeping the scores' sum."""

import pytest
import torch

from fedltf_core.label_noise.noise_model import NoiseModel
from fedltf_core.label_noise.suspects.shrinkage import with_shrunk_pairs, with_sum

LABELS = torch.arange(100) % 5


def shrunk(everywhere, on_one_pair, labels=LABELS):
    mistakes = everywhere * (1 - torch.eye(5))
    mistakes[0, 1] += on_one_pair
    matrix = mistakes + (1 - mistakes.sum(dim=1)).diag()
    return with_shrunk_pairs(NoiseModel(torch.zeros(100, 5), matrix), labels).transition_matrix


def test_a_pair_that_stands_out_of_even_noise_is_shrunk():
    matrix = shrunk(0.02, 0.1)

    assert 0.04 < matrix[0, 1] < 0.07
    assert matrix[2, 1] > 0.03
    assert matrix.sum(dim=1).tolist() == pytest.approx([1] * 5)


def test_noise_on_one_pair_alone_stays():
    assert float(shrunk(0, 0.4)[0, 1]) == pytest.approx(0.4)


def test_a_site_with_one_class_keeps_its_matrix():
    assert float(shrunk(0.02, 0.1, torch.zeros(100).long())[0, 1]) == pytest.approx(0.12)


def test_the_odds_move_alike_and_0_stays():
    assert with_sum(torch.tensor([0, 0.2, 0.5]), 1.3).tolist() == pytest.approx([0, 0.5, 0.8])
    assert with_sum(torch.zeros(3), 0).tolist() == [0, 0, 0]
