import pytest
import torch
from torch.nn.functional import adaptive_avg_pool2d

from fedltf_core.models.backbones import lenet5


@pytest.mark.parametrize("side", [33, 45, 64, 100])
def test_large_images_are_pooled_alike_on_mps_without_adaptive_pooling(monkeypatch, side):
    pool, pixels = lenet5(3, side)[0][0], torch.rand(2, 3, side, side)
    pixels = pixels.contiguous(memory_format=torch.channels_last)
    expected = adaptive_avg_pool2d(pixels, 32)
    assert torch.equal(pool(pixels), expected)
    assert not pool.state_dict()

    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    monkeypatch.setitem(lenet5.__globals__, "adaptive_avg_pool2d", None)
    torch.testing.assert_close(pool(pixels), expected)
