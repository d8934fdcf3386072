"""The private probe's transition matrix, and the correction by it."""

import pytest
import torch

from fedltf_core.privacy.probe import (
    backward_correction,
    shrink_to_prior,
    uniform_transition_matrix,
)

EVEN = uniform_transition_matrix(torch.ones(4))
ONE_WAY = torch.tensor([[0.6, 0.4, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]).double()


def test_one_way_noise_is_found_and_undone():
    draws, true = torch.Generator().manual_seed(0), torch.arange(8000) % 4
    jitter = torch.randn(8000, 4, generator=draws).double()
    scores = (3 * torch.eye(4)[true] + 0.8 * jitter).softmax(dim=1) @ ONE_WAY

    learnt = shrink_to_prior(2000 * ONE_WAY, EVEN)

    torch.testing.assert_close(learnt, ONE_WAY, atol=0.04, rtol=0)
    before, after = (
        (s.argmax(dim=1) != true).sum() for s in (scores, scores @ backward_correction(learnt))
    )
    assert after < before / 2


def test_classes_that_are_swapped_half_the_time_do_not_blow_up_the_correction():
    swapped = torch.block_diag(torch.full((2, 2), 0.5), torch.eye(2)).double()
    assert backward_correction(swapped).abs().max() < 2


def test_a_site_keeps_its_own_rate_and_leaves_the_federations_pattern_only_on_evidence():
    federation = ONE_WAY.lerp(EVEN, 0.1)
    alike, other = ONE_WAY, ONE_WAY[[2, 1, 0, 3]][:, [2, 1, 0, 3]]
    few = torch.tensor([[1.0, 0, 1, 0], [0, 3, 0, 0], [0, 0, 3, 0], [0, 0, 0, 3]]).double()

    assert shrink_to_prior(200 * torch.eye(4).double(), federation).diag().min() > 0.98
    assert shrink_to_prior(200 * other, federation)[2, 1] == pytest.approx(0.4, abs=0.03)
    assert shrink_to_prior(200 * alike, federation)[0, 1] == pytest.approx(0.4, abs=0.03)
    assert (
        shrink_to_prior(few, federation)[0, 1] > 0.1
    )  # It has not seen that mistake, but others have.
