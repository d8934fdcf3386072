"""Cut a pretrained network between two of its residual blocks, so that only the last ones train."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fedltf_core.errors import SettingsError
from fedltf_core.models import Network
from fedltf_core.models.pretrained.backbone import PretrainedBackbone


class Parts(NamedTuple):
    """A network, cut in two.

    Both share their layers with the network, and `last(early(pixels))` gives its logits.
    """

    early: nn.Sequential
    last: nn.Sequential  # The last blocks with the pooling, and then the head.


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


def split_network(network: Network, blocks: int) -> Parts:
    """Cut before the last `blocks` blocks. Move the network to its device first."""
    is_cropped = isinstance(network.backbone, nn.Sequential)
    *crop, backbone = network.backbone.children() if is_cropped else [network.backbone]
    assert isinstance(backbone, PretrainedBackbone)
    stem, chain, pooling = _layers(backbone.network)
    if blocks > len(chain):
        raise SettingsError(
            f"The backbone has {len(chain)} blocks, so its last {blocks} cannot be trained. Lower "
            "finetune.blocks, or set it to null to train the whole network."
        )
    return Parts(
        nn.Sequential(*crop, _Function(backbone.prepared), *stem, *chain[:-blocks]),
        nn.Sequential(nn.Sequential(*chain[-blocks:], *pooling), network.head),
    )


def _layers(net: Any) -> tuple[list[nn.Module], list[nn.Module], list[nn.Module]]:
    """List the layers before the blocks, the blocks, and the layers after them."""
    kind = type(net).__module__.partition(".")[0], type(net).__name__
    if kind == ("timm", "ResNet"):
        stem = [net.conv1, net.bn1, net.act1, net.maxpool]
        return stem, [*net.layer1, *net.layer2, *net.layer3, *net.layer4], [net.global_pool]
    if kind == ("transformers", "Dinov2Model"):
        class_token = _Function(lambda tokens: tokens[:, 0])
        return [net.embeddings], [*net.encoder.layer], [net.layernorm, class_token]
    raise SettingsError(
        f"finetune.blocks knows the blocks of timm's ResNets and of DINOv2, and this backbone is a "
        f"{kind[1]}. Drop finetune.blocks; finetune.layer_decay slows the early layers of any."
    )
