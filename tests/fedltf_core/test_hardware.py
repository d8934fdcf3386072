import pytest
import torch

from fedltf_core.errors import SettingsError
from fedltf_core.hardware import Hardware, choose_hardware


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
