import subprocess
import sys

import numpy as np
import pytest
import torch

from fedltf_core import hardware as cpu
from fedltf_core import hardware as devices
from fedltf_core.errors import SettingsError
from fedltf_core.hardware import Hardware, _cgroup_limits, choose_hardware, layout_for
from tests.support.gpus import CUDA_FULL, MPS_FULL, NO_KERNEL, gpus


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
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True}, raising=False)
    assert choose_hardware("cpu", "auto").bf16 is bf16
    assert choose_hardware("cpu", "fp32").bf16 is False


@pytest.mark.parametrize(
    ("avx512_bf16", "amx", "cpuinfo", "bf16"),
    [
        (False, False, "flags\t: avx2 avx512f", False),
        (True, False, "flags\t: avx512f", True),
        (False, True, "flags\t: avx512f", True),
        (False, False, "Features\t: asimd i8mm", False),
        (False, False, "Features\t: asimd bf16 i8mm", True),
    ],
)
def test_an_older_pytorch_finds_bf16_too(monkeypatch, tmp_path, avx512_bf16, amx, cpuinfo, bf16):
    (tmp_path / "cpuinfo").write_text(f"model name\t: Some CPU\n{cpuinfo}\n")
    monkeypatch.setattr(cpu, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(cpu, "_sysctl", lambda _: "")
    monkeypatch.setattr(cpu, "_capabilities", cpu._capabilities_on_older_torch.__wrapped__)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    hardware = choose_hardware("cpu", "auto")
    assert (hardware.bf16, hardware.device_name) == (bf16, "Some CPU")


@pytest.mark.parametrize(
    ("cuda", "mps", "chosen"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_takes_cuda_then_mps_then_the_cpu(cuda, mps, chosen):
    with gpus(**{name: None for name, there in (("cuda", cuda), ("mps", mps)) if there}):
        hardware = choose_hardware("auto", "fp32")
    assert (hardware.device.type, hardware.fallback) == (chosen, "")


def test_auto_passes_over_a_gpu_that_fails_and_tries_each_once():
    with gpus(cuda=NO_KERNEL, mps=None) as tried:
        first, second = choose_hardware("auto", "fp32"), choose_hardware("auto", "fp32")
    assert first == second
    assert first.device.type == "mps"
    assert "takes mps, as cuda fails a small test (CUDA error: no kernel image" in first.fallback
    assert tried == ["cuda", "mps"]


def test_a_gpu_that_is_counted_but_not_available_is_explained():
    old = RuntimeError("The NVIDIA driver is too old (found version 12020). See http://a.b/c")
    with gpus(cuda=old):
        devices.torch.cuda.is_available = lambda: False
        assert "too old (found version 12020)). Install" in choose_hardware("auto", "fp32").fallback


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (NO_KERNEL, r"no kernel image .*\)\. Install a PyTorch build"),
        (RuntimeError("CUDA error: out of memory"), r"out of memory\)\. Stop other programs"),
        (OSError("cannot load /home/ann/libcudnn.so"), r"\(cannot load\)\. Install"),
    ],
)
def test_a_named_gpu_that_fails_is_refused_with_cause_and_remedy(fault, said):
    with gpus(cuda=fault), pytest.raises(SettingsError, match=f"device=cuda:0 fails.*{said}"):
        choose_hardware("cuda:0", "auto")


def test_the_small_test_passes_only_with_the_right_result(monkeypatch):
    devices._try_kernels("cpu")
    monkeypatch.setattr(devices, "conv2d", lambda *_: torch.zeros(2, 2, 1, 1))
    with pytest.raises(RuntimeError, match="wrong"):
        devices._try_kernels("cpu")


@pytest.mark.parametrize("full", [CUDA_FULL, MPS_FULL])
def test_outputs_halve_their_batch_until_it_fits(full):
    images = np.arange(70 * 4, dtype=np.uint8).reshape(70, 1, 2, 2)
    hardware, layer, sizes, room = Hardware(torch.device("cpu"), False), torch.nn.Flatten(), [], 20

    def allocate(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > room:
            raise full

    layer.register_forward_pre_hook(allocate)
    assert torch.equal(hardware.outputs(layer, images), torch.tensor(images).flatten(1) / 255)
    assert sizes == [70, 35, 17, 17, 17, 17, 2]
    room = 0
    with pytest.raises(RuntimeError, match="out of memory"):
        hardware.outputs(layer, images)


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


def test_auto_tries_every_card_and_a_failed_one_again_in_the_next_run():
    with gpus(cuda=NO_KERNEL, **{"cuda:1": None}) as tried:
        assert [str(devices.choose_device("auto")[0]) for _ in range(2)] == ["cuda:1"] * 2
        devices.forget_device_faults()
        devices.choose_device("auto")

    assert tried == ["cuda", "cuda:1"] * 2


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [
        ("0::/slurm/job/step", "", "memory.max"),
        ("4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_a_memory_limit_above_our_own_cgroup_is_seen(tmp_path, line, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"7:pids:/other\n{line}\n")
    for group, limit in {"slurm/job/step": "max", "slurm/job": "4096", "other": "1"}.items():
        (place := tmp_path / "sys/fs/cgroup" / folder / group).mkdir(parents=True, exist_ok=True)
        (place / name).write_text(f"{limit}\n")

    assert _cgroup_limits(tmp_path) == [4096]


def test_apples_gpu_gets_no_channels_last():
    assert layout_for(torch.device("mps")) == torch.contiguous_format


@pytest.mark.parametrize("package", ["fedltf", "client_app", "server_app"])
def test_waiting_threads_are_told_not_to_spin_before_pytorch_is_loaded(package):
    code = f"import os, sys, {package}; print(os.environ['GOMP_SPINCOUNT'], 'torch' in sys.modules)"
    said = subprocess.run([sys.executable, "-c", code], env={}, capture_output=True, text=True)

    assert said.stdout.split() == ["3000", "False"]
