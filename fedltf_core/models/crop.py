"""The cropping of Clothing1M's protocol, as a layer, so that every method gets it."""

import torch
from torch import Tensor, nn

from fedltf_core.hardware import to_device


class TrainingCrop(nn.Module):
    """Cuts a random, perhaps mirrored square in training, and the central one otherwise."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self._side = side

    def forward(self, pixels: Tensor) -> Tensor:
        side, spare = self._side, pixels.shape[-1] - self._side
        if not self.training:
            return pixels[..., spare // 2 : spare // 2 + side, spare // 2 : spare // 2 + side]
        corners = torch.randint(spare + 1, (len(pixels), 2)).tolist()
        mirrored = to_device(torch.rand(len(pixels), 1, 1, 1) < 0.5, pixels.device)
        crops = torch.stack(
            [
                image[:, y : y + side, x : x + side]
                for image, (y, x) in zip(pixels, corners, strict=True)
            ]
        )
        return torch.where(mirrored, crops.flip(-1), crops)
