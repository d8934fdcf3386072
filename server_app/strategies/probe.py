"""Stage 2: the encoder is frozen, and only the linear layer travels."""

from pydantic import JsonValue
from torch import nn

from fedltf_core.models.standard_scale import standard_scale
from fedltf_core.settings.phases import ProbeSettings
from fedltf_core.wire.protocol import Statistics
from server_app.rounds.round import INFERENCE_COST, Round
from server_app.strategies.base import PhaseStrategy
from server_app.transport.site_registry import Site


class ProbeStrategy(PhaseStrategy):
    settings: ProbeSettings

    def plan_rounds(self) -> list[Round]:
        network = self.federation.network
        cost = 0.0003 if self.federation.model.pretrained else None
        training = self.training_rounds("probe", {"head": network.head}, epoch_cost=cost)
        if not (training and self.settings.standardise):
            return training
        moments = {"mean": (network.features,), "square": ()}
        return [Round(0, "moments", {}, moments, work=INFERENCE_COST, trains=False), *training]

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        if not step.trains:
            mean = statistics["mean"]
            scale = standard_scale(float(statistics["square"] - mean @ mean))
            self.state |= {"centre": mean.tolist(), "scale": scale}
            # Its random weights were drawn for features of another scale.
            for parameter in self.federation.network.head.parameters():
                nn.init.zeros_(parameter)
        return []

    def options(self, step: Round, site: Site) -> dict[str, JsonValue]:
        return self.state
