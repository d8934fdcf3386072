"""Stage 2: the encoder is frozen, and only the linear layer travels."""

from torch import nn

from server_app.strategies.base import PhaseStrategy, Round


class ProbeStrategy(PhaseStrategy):
    def plan_rounds(self) -> list[Round]:
        return self.training_rounds(
            "probe", {"head": self.federation.network.head}, epoch_cost=0.02
        )

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}
