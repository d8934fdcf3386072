"""Half-precision replies."""

import numpy as np
import torch
from torch import nn

from fedltf_core.wire.weights import Bf16DeltaCodec, pack, unpack
from tests.support.runs import EIGHT_PX, metrics_of


def test_a_tiny_step_survives_and_buffers_are_exact():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    codec, before = Bf16DeltaCodec.of(module), module[0].weight.detach().clone()
    with torch.no_grad():
        module[0].weight += 1e-5
        module[1].running_var.fill_(1e-4)

    unpack(codec.decode(codec.encode(pack(module))), module)

    np.testing.assert_allclose((module[0].weight - before).detach(), 1e-5, rtol=0.02)
    assert (module[1].running_var == 1e-4).all()


def test_a_run_uploads_half_as_much_and_learns_the_same(train):
    whole, half = (
        train("method=fedavg", EIGHT_PX, f"federation.half_precision={on}") for on in (False, True)
    )

    ratio = half.summary["phases"][0]["bytes_up"] / whole.summary["phases"][0]["bytes_up"]
    assert 0.5 < ratio < 0.51
    losses = [[line["loss"] for line in metrics_of(each.folder)] for each in (whole, half)]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=1e-3)
