"""FedAvg (McMahan et al., 2017)."""

from server_app.strategies.base import PhaseStrategy, Round


class SupervisedStrategy(PhaseStrategy):
    def plan_rounds(self) -> list[Round]:
        return self.training_rounds("supervised", {"network": self.federation.network})
