"""The online network of stage 1: the backbone under the heads of a self-supervised objective."""

import copy

import torch
from torch import nn

from fedltf_core.models import Network
from fedltf_core.settings.groups import SslSettings
from fedltf_core.settings.phases import PretrainSettings

_WITH_PREDICTOR = ("byol", "fedema", "simsiam")


class OnlineNetwork(nn.Module):
    """Stage 1's network.

    The encoder is backbone and projector. An objective without a predictor has the identity.
    """

    def __init__(self, network: Network, settings: PretrainSettings, ssl: SslSettings) -> None:
        super().__init__()
        hidden: int | None = settings.hidden_width
        width = settings.projection_width
        if ssl.type.startswith("moco"):
            hidden, width = ssl.hidden_width, ssl.key_width
        self.encoder = nn.Sequential(network.backbone, _head(network.features, hidden, width))
        has_predictor = ssl.type in _WITH_PREDICTOR
        self.predictor = _head(width, hidden, width) if has_predictor else nn.Identity()


def _head(inputs: int, hidden: int | None, outputs: int) -> nn.Module:
    if hidden is None:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(
        nn.Linear(inputs, hidden),
        nn.BatchNorm1d(hidden),
        nn.ReLU(inplace=True),
        nn.Linear(hidden, outputs),
    )


def ema_copy(encoder: nn.Module) -> nn.Module:
    """Make a target network. It is in training mode, to keep BatchNorm statistics of its own."""
    return copy.deepcopy(encoder).requires_grad_(False).train()


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, *, momentum: float) -> None:
    """Set target = momentum * target + (1 - momentum) * online, for parameters but not buffers."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 1 - momentum)
