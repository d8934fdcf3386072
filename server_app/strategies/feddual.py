"""The FedDual family. On the wire it is FedAvg: a personal model never leaves its site."""

from torch import nn

from fedltf_core.models import Network
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.phases import FedDualSettings
from server_app.rounds import Round
from server_app.strategies.base import PhaseStrategy


class FedDualStrategy(PhaseStrategy):
    settings: FedDualSettings

    def plan_rounds(self) -> list[Round]:
        return self.training_rounds(
            "feddual",
            {"network": self.federation.network},
            metrics=("loss", "kept"),
        )

    def frozen(self) -> dict[str, nn.Module]:
        pretrained = self.settings.features == "pretrained"
        return {"encoder": self.federation.network.backbone} if pretrained else {}

    def begin(self) -> None:
        """Stage 1's encoder only selects: the network starts as it does in the other variants."""
        if self.frozen() and self.rounds and not self.federation.model.pretrained:
            with seeded_initialisation(self.federation.settings.seed, "network"):
                self.federation.network.load_state_dict(Network(self.federation.model).state_dict())
