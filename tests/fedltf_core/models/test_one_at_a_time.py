import torch
from torch import nn

from client_app.job.models import OneAtATime


class Meddling(nn.Module):
    """Uses the batch's statistics and random draws, even in eval mode."""

    def forward(self, pixels):
        return (pixels - pixels.mean()).flatten(1) + torch.rand(len(pixels), 4)


def test_an_added_image_changes_no_other_images_features():
    pixels = torch.rand(4, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    alone = OneAtATime(Meddling())

    assert torch.equal(alone(pixels)[1:], alone(pixels[1:]))
    assert not torch.allclose(Meddling()(pixels)[1:], Meddling()(pixels[1:]))
