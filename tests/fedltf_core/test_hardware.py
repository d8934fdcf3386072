import copy

import pytest
import torch

from fedltf_core.errors import SettingsError
from fedltf_core.hardware import Hardware, choose_hardware
from fedltf_core.training.winograd import use_winograd


@pytest.mark.parametrize(
    ("instructions", "bf16"),
    [
        ("avx2", False),
        ("avx512_f", False),
        ("avx512_bf16", True),
        ("amx_bf16", True),
        ("bf16", True),
    ],
)
def test_bf16_is_chosen_only_where_the_processor_has_it(monkeypatch, instructions, bf16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    assert choose_hardware("cpu", "auto").bf16 is bf16
    assert choose_hardware("cpu", "fp32").bf16 is False


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_takes_cuda_then_mps_then_the_cpu(monkeypatch, cuda, mps, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert choose_hardware("auto", "fp32").device.type == chosen


def test_a_missing_device_is_refused():
    with pytest.raises(SettingsError, match="cuda:7 is not there"):
        choose_hardware("cuda:7", "auto")


def test_layers_run_in_bf16_and_channels_last_but_results_are_fp32():
    hardware = Hardware(torch.device("cpu"), bf16=True)
    layer, seen = hardware.place(torch.nn.Conv2d(3, 4, 3)), []
    layer.register_forward_hook(lambda _, inputs, output: seen.append(output))

    assert hardware.forward(layer, torch.rand(2, 3, 8, 8)).dtype == torch.float32
    assert seen[0].dtype == torch.bfloat16
    assert seen[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("side", [4, 6, 7, 8])
def test_winograd_gives_the_convolution_and_its_gradients(side):
    torch.manual_seed(side)
    plain = torch.nn.Conv2d(128, 144, 3, padding=1, bias=False)
    use_winograd(fast := copy.deepcopy(plain))
    maps, weights = (
        torch.randn(32, 128, side, side, requires_grad=True),
        torch.randn(144, side, side),
    )

    def results(layer):
        output = layer(maps)
        return output, *torch.autograd.grad((output * weights).sum(), [maps, layer.weight])

    for ours, theirs in zip(results(fast), results(plain), strict=True):
        assert 0 < (ours - theirs).abs().max() < 1e-4 * theirs.abs().max()
    assert "Convolution" not in fast(maps).grad_fn.name()
    assert "Convolution" in fast.eval()(maps).grad_fn.name()
    assert fast.state_dict().keys() == plain.state_dict().keys()
