"""Random views of a whole batch at once, with independent parameters for every image.

Parameters are drawn on the CPU and pixels are transformed on the device, so that a seed gives the
same views everywhere.
"""

import torch
from torch import Tensor

from fedltf_core.images.augment.colour import random_greyscale, random_jitter
from fedltf_core.images.augment.crop import random_crop_and_flip
from fedltf_core.settings.phases import AugmentSettings


def random_view(pixels: Tensor, settings: AugmentSettings, generator: torch.Generator) -> Tensor:
    """Crop, flip, jitter and grey a batch of shape (batch, channels, side, side) in [0, 1]."""
    view = random_crop_and_flip(
        pixels, min_area=settings.min_crop_area, flip=settings.flip, generator=generator
    )
    view = random_jitter(
        view,
        probability=settings.jitter,
        strength=settings.jitter_strength,
        hue=settings.hue,
        generator=generator,
    )
    return random_greyscale(view, probability=settings.greyscale, generator=generator)
