"""FedAvg (McMahan et al., 2017), and the methods that change only what a site does."""

from server_app.rounds.round import Round
from server_app.strategies.base import PhaseStrategy


class SupervisedStrategy(PhaseStrategy):
    """The whole network travels, and the task has the name of the phase's type."""

    def metrics(self) -> tuple[str, ...]:
        """Name the numbers that each site reports."""
        return ("loss",)

    def plan_rounds(self) -> list[Round]:
        return self.training_rounds(
            self.settings.type,
            {"network": self.federation.network},
            metrics=self.metrics(),
        )
