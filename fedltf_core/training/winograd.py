"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), for training in fp32 on a CPU.

It needs a quarter of the multiplications, and PyTorch's CPU kernels do not offer it. On a small
map each transform is one matrix product, so it repays where there are many channels.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, nn

_LARGEST_SIDE, _FEWEST_CHANNELS, _FEWEST_PIXELS = 8, 128, 512
_TILE, _POINTS = 4, 6
_INPUT = (
    *((4, 0, -5, 0, 1, 0), (0, -4, -4, 1, 1, 0), (0, 4, -4, -1, 1, 0)),
    *((0, -2, -1, 2, 1, 0), (0, 2, -1, -2, 1, 0), (0, 4, 0, -5, 0, 1)),
)
_KERNEL_IN_24THS = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class WinogradConv2d(nn.Conv2d):
    """The same layer, with the same weights. In eval mode it runs as PyTorch's does."""

    def forward(self, input: Tensor) -> Tensor:
        count, _, side, width = input.shape
        suits = _TILE <= side == width <= _LARGEST_SIDE and count * side**2 >= _FEWEST_PIXELS
        plain_cpu = input.is_cpu and not torch.is_autocast_enabled("cpu")
        if self.training and suits and plain_cpu and input.dtype == torch.float32:
            return _convolved(input, self.weight)
        return super().forward(input)


@contextmanager
def winograd_layers(module: nn.Module) -> Iterator[None]:
    """Have a module's wide 3x3 convolutions train by Winograd's method, inside the block only."""
    layers = [layer for layer in module.modules() if _suits(layer)]
    for layer in layers:
        layer.__class__ = WinogradConv2d
    try:
        yield
    finally:
        for layer in layers:
            layer.__class__ = nn.Conv2d


def _suits(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding, layer.padding_mode) == ((3, 3), (1, 1), "zeros")
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        and layer.bias is None
        and min(layer.in_channels, layer.out_channels) >= _FEWEST_CHANNELS
    )


def _convolved(maps: Tensor, weight: Tensor) -> Tensor:
    """Convolve maps (batch, channels, side, side) with a weight (outputs, channels, 3, 3)."""
    count, channels, side, _ = maps.shape
    into, of_kernel, back = _transforms(side)
    spread = into @ maps.permute(2, 3, 0, 1).reshape(side**2, -1)
    kernels = of_kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)
    products = spread.view(_POINTS**2, -1, channels) @ kernels.view(_POINTS**2, -1, channels).mT
    result = (back @ products.view(len(into), -1)).view(side, side, count, -1)
    return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


@cache
def _transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three matrices for a whole map, with its padding and its tiles folded in."""
    tiles = math.ceil(side / _TILE)
    into = torch.zeros(_POINTS, tiles, _TILE * tiles + 2)
    back = torch.zeros(_POINTS, tiles, _TILE * tiles)
    for tile, start in enumerate(range(0, side, _TILE)):
        into[:, tile, start : start + _POINTS] = torch.tensor(_INPUT)
        back[:, tile, start : start + _TILE] = torch.tensor(_OUTPUT).T

    def both_ways(one_way: Tensor) -> Tensor:
        return torch.einsum("pty,qux->pqtuyx", one_way, one_way).reshape(-1, side**2)

    kernel = torch.tensor(_KERNEL_IN_24THS) / 24
    return both_ways(into[..., 1 : side + 1]), kernel.kron(kernel), both_ways(back[..., :side]).T
