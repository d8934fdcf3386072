"""Learning the noise from a probe's scores."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedltf_core.label_noise.rare_classes import floor_rare_class_probs, rare_classes
from fedltf_core.label_noise.site_weights import site_weights
from fedltf_core.label_noise.transition_matrix import (
    backward_correction,
    posterior,
    shrink_to_prior,
    site_transition_matrix,
    uniform_transition_matrix,
)
from fedltf_core.label_noise.votes import VoteCounts
from fedltf_core.losses.forward_correction import forward_corrected_loss

EVEN = uniform_transition_matrix(torch.ones(4))
ONE_WAY = torch.tensor([[0.6, 0.4, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]).double()


def labelled_by(confusion, images, seed=0):
    draws = torch.Generator().manual_seed(seed)
    true = torch.arange(images) % len(confusion)
    labels = torch.multinomial(confusion[true], 1, generator=draws)[:, 0]
    return true, labels, torch.randn(images, len(confusion), generator=draws).double()


def test_one_way_noise_is_found_and_undone():
    true, labels, jitter = labelled_by(ONE_WAY, 8000)
    scores = (3 * torch.eye(4)[true] + 0.8 * jitter).softmax(dim=1) @ ONE_WAY

    learnt = shrink_to_prior(VoteCounts.of(scores, labels).effective_counts, EVEN)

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


def test_the_labels_of_a_class_that_the_probe_never_predicts_are_believed():
    labels = torch.tensor([0] * 300 + [1] * 300 + [2] * 12)
    logits = 20 * torch.eye(3)[labels % 2]  # The rare class looks just like the first.
    counts, predicted = (x.bincount(minlength=3) for x in (labels, logits.argmax(dim=1)))

    def belief(rare):
        learnt = site_transition_matrix(
            logits, labels, prior=uniform_transition_matrix(counts), rare=rare
        )
        return posterior(floor_rare_class_probs(rare, logits, labels), labels, learnt)[-1, 2]

    assert belief(rare_classes(predicted, counts)) > 0.9
    assert belief(torch.zeros(3, dtype=torch.bool)) < 0.5


@given(
    pairs=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=60),
    least=st.integers(1, 6),
)
def test_no_vote_rests_on_too_few_images_and_any_tally_gives_a_confusion(pairs, least):
    predicted, labels = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    margins = 1 + torch.arange(len(pairs)) / 100

    def votes(margins):
        return VoteCounts.of(
            torch.eye(4)[predicted] * margins[:, None], labels, min_images=least
        ).votes

    # A cell rests on the images that move it.
    movers = sum(
        (votes(margins + (torch.arange(len(pairs)) == row)) - votes(margins)).abs() > 1e-9
        for row in range(len(pairs))
    )
    assert (((votes(margins) == 0) & (movers == 0)) | (torch.as_tensor(movers) >= least)).all()
    counts = labels.bincount(minlength=4)
    learnt = site_transition_matrix(
        torch.eye(4)[predicted],
        labels,
        prior=uniform_transition_matrix(counts),
        rare=counts < least,
    )
    assert (learnt > 0).all()
    torch.testing.assert_close(learnt.sum(dim=1), torch.ones(4))
    assert backward_correction(learnt.double()).isfinite().all()


def test_the_forward_loss_and_the_posterior_follow_bayes():
    logits, confusion = torch.tensor([[0.8, 0.2]] * 2).log(), torch.tensor([[0.6, 0.4], [0.0, 1.0]])

    assert forward_corrected_loss(logits[:1], torch.tensor([1]), confusion) == pytest.approx(
        -math.log(0.52)
    )
    torch.testing.assert_close(
        posterior(logits, torch.tensor([1, -1]), confusion),
        torch.tensor([[0.32 / 0.52, 0.2 / 0.52], [0.8, 0.2]]),
    )


def test_sites_are_weighed_only_if_they_differ_by_more_than_chance():
    assert site_weights({"a": (9, 20), "b": (5, 20), "c": (7, 20)}, classes=10) == {}
    weights = site_weights({"a": (900, 1000), "b": (500, 1000), "c": (100, 1000)}, classes=10)
    assert weights == pytest.approx({"a": 1, "b": 0.25, "c": 0.1}, abs=0.01)
