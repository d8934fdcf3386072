"""The local training loop, and the faster convolution that it uses."""

import copy
from contextlib import suppress

import pytest
import torch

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
