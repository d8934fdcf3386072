"""A run that is ready to start."""

from dataclasses import dataclass, field

from fedltf_core.data.dataset import Problem, Split
from fedltf_core.hardware import Hardware
from fedltf_core.models import ModelSpec, Network
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.reviews import Review
from server_app.planning.reuse import ReusedStage1, Stage1Fingerprint
from server_app.records.inventory import Inventory
from server_app.records.summary import SiteSummary

AS_GIVEN = "as given"  # The partition of images whose source names their sites.


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start. Only the scorer is given `test` and `loss_samples`.

    `settings` differ from those asked for where a default did not suit the data or the machine.

    Attributes:
        network: With the weights that the run starts or goes on from.
        inventory: Digests of the data, by which a resumed run sees that it is the same.
        partition: How the images came to their sites, in words.
        loss_samples: Samples of rightly and wrongly labelled training images, for the loss curves.
        fingerprint: All that stage 1's weights depend on, if the run has a stage 1.
        reused: Stage 1 of another run, if `pretrain.from` names one.
        reviews: Those of `data.reviews`, as they were when the plan was made. None on a resume.
    """

    settings: Settings
    hardware: Hardware
    model: ModelSpec
    network: Network
    sites: list[SiteSummary]
    test: Split
    inventory: Inventory
    partition: str
    loss_samples: dict[str, Split] = field(default_factory=dict)
    fingerprint: Stage1Fingerprint | None = None
    reused: ReusedStage1 | None = None
    reviews: list[Review] | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
