"""What the phases of a run share: the settings, the global model and the sites."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import MinimumMet, Order
from server_app.transport.site_registry import Participant, SiteRegistry


@dataclass
class Federation:
    """Each phase takes `network` as the one before left it."""

    settings: Settings
    model: ModelSpec
    network: Network
    sites: list[Participant]
    registry: SiteRegistry
    run_id: str
    sites_are_dealt: bool = False  # From one pool of images, by a simulation.
    minimum_met: MinimumMet | None = None

    @property
    def folder(self) -> Path:
        return self.settings.output_dir

    def set_thresholds(self, thresholds: tuple[float, ...]) -> None:
        self.model = replace(self.model, thresholds=thresholds)
        self.network.target = self.model.target

    def order(self, task: str, site: Participant, **details: Any) -> Order:
        """Address a task to a site. `details` are further fields of the Order."""
        return Order(
            task=task,
            site=site.name,
            settings=self.settings,
            model=self.model,
            run_id=self.run_id,
            code=code_fingerprint(),
            data_digest=site.data_digest,
            minimum_met=self.minimum_met,
            **details,
        )
