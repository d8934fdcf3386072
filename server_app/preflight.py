"""Everything that can be refused before training starts."""

from dataclasses import dataclass

from fedltf_core.data.dataset import Split
from fedltf_core.data.shares import deal
from fedltf_core.data.sources import load_dataset
from fedltf_core.hardware import Hardware, choose_hardware, has_bf16
from fedltf_core.models import ModelSpec
from fedltf_core.settings.schema import Settings
from server_app.run_folder import refuse_used_folder
from server_app.summary import SiteSummary


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start. Only the scorer is given `test`."""

    settings: Settings
    hardware: Hardware
    model: ModelSpec
    sites: list[SiteSummary]
    test: Split
    warnings: list[str]


def check_machine(settings: Settings) -> Hardware:
    refuse_used_folder(settings.output_dir)
    return choose_hardware(settings.device, settings.precision)


def preflight(settings: Settings) -> Plan:
    hardware = check_machine(settings)
    dataset = load_dataset(settings.data)
    _, channels, image_size, _ = dataset.train.images.shape
    sites = [
        SiteSummary(name=name, images=len(share.rows), noise_rate=share.noise_rate)
        for name, share in deal(dataset, settings).items()
    ]
    model = ModelSpec(settings.model.type, channels, image_size, dataset.classes)
    return Plan(settings, hardware, model, sites, dataset.test, _warnings(settings, hardware))


def _warnings(settings: Settings, hardware: Hardware) -> list[str]:
    warnings = []
    if hardware.bf16 and not has_bf16(hardware.device):
        warnings.append("This device only emulates bf16. precision=auto would be faster.")
    if settings.preset == "paper" and hardware.device.type == "cpu":
        warnings.append("preset=paper takes days without a GPU. preset=cpu is made for a CPU.")
    return warnings
