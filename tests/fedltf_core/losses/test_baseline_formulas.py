"""The baselines' formulas, against values worked out apart from this code."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy

from client_app.tasks.feddual import pull_together
from client_app.tasks.fedltf import finetune_loss
from fedltf_core.images.augment import random_rotation
from fedltf_core.label_noise import (
    cores_sieve,
    gmm_upper_component,
    knn_vote_mask,
    lid_from_distances,
    mean_lid,
    relabelled,
)
from fedltf_core.losses import (
    ParameterDistance,
    cores_loss,
    coteaching_losses,
    fednoro_loss,
    losses_by_class,
    lsr_loss,
    mask_losses,
    mixup_loss,
    small_loss_mask,
    symmetric_cross_entropy,
)
from server_app.strategies.fednoro import discounts_by, distance, scaled_by_class
from tests.support.runs import settings_for

S = torch.tensor([[2.0, 1, 0], [0, 1, 3]], dtype=torch.float64)
U = torch.tensor([[1.0, 2, 0], [0, 0, 1]], dtype=torch.float64)
Y, SHARES = torch.tensor([0, 1]), torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)

close = partial(pytest.approx, abs=1e-5)


def paper(method, phase="train"):
    return settings_for("preset=paper", f"method={method}").phases[phase]


def drifted():
    layer = nn.Linear(2, 1, bias=False)
    drift = ParameterDistance(layer)
    layer.weight.data += torch.tensor([0.3, 0.4])
    return drift


def test_fedprox():
    loss = cross_entropy(S, Y) + paper("fedprox").mu / 2 * drifted().squared()
    assert loss.item() == close(1.289976)


def test_symmetric_cross_entropy():
    weights = paper("symmetric_ce").model_dump(include={"alpha", "beta", "log_zero"})
    loss = partial(symmetric_cross_entropy, S, Y, **weights)
    assert [loss().mean(), loss(alpha=0).mean()] == close([5.749777, 5.620904])
    assert loss(log_zero=-4).mean() == close(2.570000)


def test_each_coteaching_network_learns_from_the_others_pick():
    losses = coteaching_losses(S, U, torch.tensor([1, 2]), forget=0.5)
    assert [each.mean() for each in losses] == close([1.407606, 0.551445])


@given(st.lists(st.floats(0, 9), min_size=1, max_size=99), st.integers(0, 100))
def test_coteaching_keeps_the_floor_of_smallest_losses(values, percent):
    losses = torch.tensor(values)
    kept = small_loss_mask(losses, percent / 100)
    assert kept.sum() == max(1, len(values) * (100 - percent) // 100)
    assert kept.all() or losses[kept].max() <= losses[~kept].min()


def test_fedlsr_in_both_forms():
    loss = partial(lsr_loss, S, U, Y, blend=0.3, gamma=0.4, entropy_weight=0.6)
    assert loss(form="paper").mean() == close(2.026785)
    assert (loss(form="paper", gamma=1) - loss(form="paper", gamma=0)).mean() == close(0.264555)
    assert loss(form="code").mean() == close(1.923582)
    assert loss(form="code", gamma=0, entropy_weight=0).mean() == close(1.297561)


def test_a_rotation_stays_within_its_limit():
    image = torch.zeros(200, 1, 41, 41)
    image[:, 0, 20, 38] = 1
    turned = random_rotation(image, degrees=30, generator=torch.Generator().manual_seed(0))
    heights = turned.flatten(1).argmax(dim=1) // 41 - 20
    assert (heights.min(), heights.max()) == (-9, 9)  # 18 * sin 30


def test_fedcorr():
    blended, strength = (
        mixup_loss(S, Y, Y.flip(0), lam=0.3).mean(),
        paper("fedcorr", "preprocess"),
    )
    assert blended == close(1.988726)
    assert (blended + strength.proximal * 0.2 * drifted().norm()).item() == close(2.488726)
    assert (blended + strength.proximal * 0.2 * drifted().squared()).item() == close(2.238726)
    assert lid_from_distances(torch.tensor([[1.0, 2, 4]])).item() == close(1.442695)


def test_the_norm_has_a_gradient_before_any_drift():
    layer = nn.Linear(2, 1, bias=False)
    ParameterDistance(layer).norm().backward()
    assert layer.weight.grad.tolist() == [[0, 0]]


def test_intrinsic_dimension_is_that_of_the_space_that_points_fill():
    points = torch.rand(600, 3, generator=torch.Generator().manual_seed(0))
    assert mean_lid(points[:, :1].expand(600, 3)) == pytest.approx(1, abs=0.2)
    assert mean_lid(points) == pytest.approx(3, abs=0.4)
    assert mean_lid(torch.ones(5, 3)) == 0


def test_fednoro():
    settings = paper("fednoro")
    loss = partial(fednoro_loss, S + SHARES.log(), U, Y, temperature=settings.temperature)
    assert [loss(weight=w).mean() for w in (0, 1, 0.8)] == close([1.060324, 0.420581, 0.548530])
    # Rounds 10, 30 and 49 of the whole run, counting from 0.
    weights = [settings.distillation_in_round(number) for number in (1, 21, 40)]
    assert weights == close([0.005390, 0.244177, 0.8])
    shares = np.array([100, 100, 200]) * discounts_by([0, 1, 2])
    assert shares / shares.sum() == close(np.array([0.426933, 0.258948, 0.314120]))
    assert discounts_by([0, 0]).tolist() == [1, 1]


def test_fednoro_measures_tensor_by_tensor_and_scales_class_by_class():
    first = {"float32": np.array([3.0, 4, 12]), "int64": np.array([9])}
    second = {"float32": np.zeros(3), "int64": np.array([0])}
    assert distance(first, second, {"float32": [2, 1]}) == 5 + 12
    losses = np.array([[1.0, 2, -1], [3, 2, -1], [-1, 2, -1], [2, -1, -1]])
    assert scaled_by_class(losses).T.tolist() == [[0, 1, 0, 0.5], [0] * 4, [0] * 4]


def test_a_mixture_marks_the_upper_group_and_nothing_among_equals():
    assert gmm_upper_component([5, 1, 1.1, 5.2, 0.9], seed=2**62).tolist() == [1, 0, 0, 1, 0]
    assert [gmm_upper_component(values, 0).any() for values in ([], [1], [2, 2, 2])] == [False] * 3


def test_cores():
    assert (
        cross_entropy(S, Y, reduction="none") - losses_by_class(S).mean(dim=1)
    ).tolist() == close([-1, 0.333333])
    kept, losses = cores_sieve(S, Y), cores_loss(S, Y, SHARES, beta=1)
    assert (kept.tolist(), losses.tolist()) == ([True, False], close([-0.7, -0.1]))
    assert mask_losses(losses, kept).mean() == close(-0.7)
    assert not mask_losses(losses.requires_grad_(), kept & False).requires_grad


def test_neighbours_vote_by_similarity_and_a_tie_keeps():
    angles = torch.tensor([0.0, 10, 20, 90, 100, 110]).deg2rad()
    vote = partial(knn_vote_mask, classes=2)
    features, labels = (
        torch.stack([angles.cos(), angles.sin()], dim=1),
        torch.tensor([0, 0, 1, 1, 1, 1]),
    )
    assert vote(features, labels, neighbours=3).tolist() == [1, 1, 0, 1, 1, 1]
    assert vote(torch.ones(2, 1), Y, neighbours=10).all()


def test_mutual_networks_move_towards_each_other_and_never_cross():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    for share, expected in [(0.1, [1, 9]), (3, [5, 5])]:
        nn.init.constant_(first.weight, 0), nn.init.constant_(second.weight, 10)
        pull_together(first, second, share)
        assert [first.weight.item(), second.weight.item()] == close(expected)


def test_warm_ups_are_the_papers_and_scale_with_the_rounds():
    coteaching, lsr, dual = paper("coteaching"), paper("fedlsr"), paper("fedcores")
    assert [coteaching.ramped(n, coteaching.ramp) for n in (1, 6, 11, 99)] == close([0, 0.5, 1, 1])
    assert [lsr.ramped(n, lsr.ramp) for n in (1, 11, 21)] == close([0, 0.5, 1])
    assert [dual.beta_in_epoch(n) for n in (5, 10)] == pytest.approx([0.5, 1], abs=0.02)
    warmups = [dual.model_copy(update={"rounds": n}).warmup_rounds for n in (1, 2, 100, 450)]
    assert warmups == [0, 1, 2, 9]


@pytest.mark.parametrize(
    ("method", "expected"),
    [("fedltf_no_kd", 1.338930), ("fedltf_no_vr", 1.288726 + 0.361474), ("finetune_ce", 1.288726)],
)
def test_each_ablation_drops_its_term(method, expected):
    assert finetune_loss(S, U, Y, paper(method, "finetune")).mean() == close(expected)


def test_only_a_confident_prediction_replaces_a_label():
    logits = torch.tensor([[math.log(3), 0, 0], [math.log(1.5), 0, 0]])
    assert relabelled(logits, torch.tensor([2, 2]), above=0.5).tolist() == [0, 2]
