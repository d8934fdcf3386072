"""Random rotations, as one resampling of the batch."""

import math

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from fedltf_core.hardware import to_device


def random_rotation(pixels: Tensor, *, degrees: float, generator: torch.Generator) -> Tensor:
    """Turn each image by up to `degrees` either way. The corners become black."""
    angle = math.radians(degrees) * (2 * torch.rand(len(pixels), generator=generator) - 1)
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros(len(pixels))
    transform = torch.stack([cos, -sin, zero, sin, cos, zero], dim=1).view(-1, 2, 3)
    grid = affine_grid(to_device(transform, pixels.device), list(pixels.shape), align_corners=False)
    return grid_sample(pixels, grid, align_corners=False)
