"""A run that is ready to start."""

from dataclasses import dataclass, field

from fedltf_core.data.dataset import Problem, Split
from fedltf_core.hardware import Hardware
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.schema import Settings
from server_app.planning.reuse import ReusedStage1, Stage1Fingerprint
from server_app.records.inventory import Inventory
from server_app.records.summary import SiteSummary


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start. Only the scorer is given `test` and `watched`.

    `settings` differ from those asked for where a default did not suit the data or the machine.
    """

    settings: Settings
    hardware: Hardware
    model: ModelSpec
    network: Network
    sites: list[SiteSummary]
    test: Split
    inventory: Inventory
    partition: str
    watched: dict[str, Split] = field(default_factory=dict)
    recipe: Stage1Fingerprint | None = None
    reused: ReusedStage1 | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
