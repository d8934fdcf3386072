"""Stage 3: the stage-2 model is both the frozen teacher and the student's start."""

from torch import nn

from server_app.strategies.base import PhaseStrategy, Round


class FinetuneStrategy(PhaseStrategy):
    def plan_rounds(self) -> list[Round]:
        return self.training_rounds("finetune", {"network": self.federation.network})

    def frozen(self) -> dict[str, nn.Module]:
        return {"teacher": self.federation.network}
