"""The one-phase baselines that need more than `SupervisedStrategy`: Co-teaching."""

from functools import cached_property

from fedltf_core.models import Network
from fedltf_core.seeds import seeded_initialisation
from server_app.rounds import Round
from server_app.strategies.base import PhaseStrategy


class CoteachingStrategy(PhaseStrategy):
    """Co-teaching: two networks travel and are averaged apart. The first is the result."""

    @cached_property
    def _peer(self) -> Network:
        with seeded_initialisation(self.federation.settings.seed, "peer", self.name):
            return Network(self.federation.model).to(self.federation.network.head.weight.device)

    def plan_rounds(self) -> list[Round]:
        models = {"network": self.federation.network, "peer": self._peer}
        return self.training_rounds("coteaching", models)

    def begin(self) -> None:
        first = next(iter(self.federation.settings.phases)) == self.name
        # Then only the last layers differ.
        if self.federation.settings.model.starts_trained or not first:
            self._peer.backbone.load_state_dict(self.federation.network.backbone.state_dict())
