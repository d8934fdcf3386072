import pytest
import torch

from fedltf_core.models import BACKBONES, ModelSpec, Network, uninitialised_network
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.wire.weights import digest, pack, unpack
from tests.support.runs import same_weights, settings_for


def spec(architecture, channels=1, side=28):
    return ModelSpec(architecture, channels, side, tuple("0123456789"))


@pytest.mark.parametrize("architecture", BACKBONES)
@pytest.mark.parametrize(("channels", "side"), [(1, 28), (3, 32), (5, 97), (2, 3)])
def test_any_channel_count_and_size_works(architecture, channels, side):
    network = Network(spec(architecture, channels, side))
    assert network(torch.rand(2, channels, side, side)).shape == (2, 10)


def test_resnet18_is_the_papers():
    network = Network(spec("resnet18", 3, 32))
    paper = settings_for("preset=paper")
    online = OnlineNetwork(network, paper.phases["pretrain"], paper.ssl)

    assert sum(parameter.numel() for parameter in network.parameters()) == 11_173_962
    heads = [*online.encoder[1], *online.predictor]
    shapes = [tuple(layer.weight.shape) for layer in heads if isinstance(layer, torch.nn.Linear)]
    assert shapes == [(4096, 512), (2048, 4096), (4096, 2048), (2048, 4096)]


def test_the_stem_follows_the_image_size():
    small, large = (Network(spec("resnet18", 3, side)).backbone for side in (32, 224))
    assert (small.conv1.stride, type(small.maxpool)) == ((1, 1), torch.nn.Identity)
    assert (large.conv1.stride, type(large.maxpool)) == ((2, 2), torch.nn.MaxPool2d)
    assert [Network(spec("small_cnn", 1, side)).features for side in (28, 224)] == [2048, 2048]


def test_packing_is_lossless_whatever_the_memory_layout():
    source = Network(spec("small_cnn", 3)).to(memory_format=torch.channels_last)
    source(torch.rand(4, 3, 28, 28))
    copy = uninitialised_network(spec("small_cnn", 3))

    unpack(pack(source), copy)

    assert pack(source).keys() == {"float32", "int64"}
    assert same_weights(source.state_dict(), copy.state_dict())
    assert digest(pack(source)) == digest(pack(copy)) != digest(pack(Network(spec("small_cnn", 3))))
