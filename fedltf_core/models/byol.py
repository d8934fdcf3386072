"""The networks of BYOL (Grill et al., 2020, arXiv:2006.07733)."""

import torch
from torch import nn

from fedltf_core.models import Network
from fedltf_core.settings.schema import PretrainSettings


class OnlineNetwork(nn.Module):
    """What travels in stage 1: the encoder (backbone and projector) and the predictor."""

    def __init__(self, network: Network, settings: PretrainSettings) -> None:
        super().__init__()
        hidden, projection = settings.hidden_width, settings.projection_width
        self.encoder = nn.Sequential(network.backbone, _head(network.features, hidden, projection))
        self.predictor = _head(projection, hidden, projection)


def _head(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, *, momentum: float) -> None:
    """Move the target's parameters towards the online ones; its buffers stay its own."""
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.lerp_(fast, 1 - momentum)
