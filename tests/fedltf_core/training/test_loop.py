"""The local training loop, and the faster convolution that it uses."""

import copy
import math
from contextlib import suppress

import pytest
import torch

from fedltf_core.losses import ParameterDistance
from fedltf_core.training.loop import RowLearner, train_locally
from fedltf_core.training.winograd import WinogradConv2d, winograd_layers
from tests.support.runs import settings_for


@pytest.mark.parametrize("side", [4, 6, 7, 8])
def test_winograd_gives_the_convolution_and_its_gradients(side):
    torch.manual_seed(side)
    plain = torch.nn.Conv2d(128, 144, 3, padding=1, bias=False)
    fast = copy.deepcopy(plain)
    maps, weights = (
        torch.randn(32, 128, side, side, requires_grad=True),
        torch.randn(144, side, side),
    )

    def results(layer):
        output = layer(maps)
        return output, *torch.autograd.grad((output * weights).sum(), [maps, layer.weight])

    with winograd_layers(fast):
        for ours, theirs in zip(results(fast), results(plain), strict=True):
            assert 0 < (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()
        assert "Convolution" not in fast(maps).grad_fn.name()
        assert "Convolution" in fast.eval()(maps).grad_fn.name()
        assert fast.state_dict().keys() == plain.state_dict().keys()


@pytest.mark.parametrize("fails", [False, True])
def test_training_leaves_the_callers_layers_as_it_found_them(fails):
    wide, norm = torch.nn.Conv2d(128, 128, 3, padding=1, bias=False), torch.nn.BatchNorm2d(128)
    module, during = torch.nn.Sequential(wide, norm.eval()), []

    def batch_loss(rows):
        during.append((type(wide), norm.training))
        if fails:
            raise KeyboardInterrupt
        return module(torch.ones(len(rows), 128, 4, 4)).mean(dim=(1, 2, 3))

    phase = settings_for("method=fedavg", "preset=smoke").phases["train"]
    with suppress(KeyboardInterrupt):
        train_locally(
            RowLearner(module, batch_loss),
            images=2,
            settings=phase,
            round_number=1,
            generator=torch.Generator(),
        )

    assert during == [(WinogradConv2d, True)]
    assert (type(wide), wide.training, norm.training) == (torch.nn.Conv2d, True, False)


def test_two_steps_with_a_proximal_term_end_where_they_do_by_hand():
    layer = torch.nn.Linear(1, 2)
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    drift = ParameterDistance(layer)
    plain = "train.lr=1", "train.momentum=0", "train.weight_decay=0", "train.local_epochs=2"

    def batch_loss(rows):
        return -layer(torch.zeros(len(rows), 1)).log_softmax(dim=1)[:, 0] + drift.squared() / 2

    loss = train_locally(
        RowLearner(layer, batch_loss),
        images=2,
        settings=settings_for("method=fedprox", *plain).phases["train"],
        round_number=1,
        generator=torch.Generator(),
    )

    # The first step takes the bias to 1/2. The second adds 1 - sigmoid(1), and pulls back by 1/2.
    assert layer.bias.tolist() == pytest.approx([0.268941, -0.268941], abs=1e-6)
    assert loss == pytest.approx((math.log(2) + math.log(1 + math.exp(-1)) + 0.25) / 2)
