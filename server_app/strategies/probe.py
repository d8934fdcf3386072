"""Stage 2: the encoder is frozen, and only the linear layer travels."""

from dataclasses import replace

from torch import nn

from fedltf_core.models.standard_scale import standard_scale
from fedltf_core.settings.phases import ProbeSettings
from fedltf_core.wire.options import ProbeOptions
from server_app.rounds.round import INFERENCE_COST, Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy


class ProbeStrategy(PhaseStrategy):
    """With `standardise`, a first step measures the mean and the scale of the features."""

    settings: ProbeSettings

    def plan_rounds(self) -> list[Round]:
        network = self.federation.network
        cost = 0.0003 if self.federation.model.pretrained else None
        training = [
            replace(step, options=lambda _: ProbeOptions(**self.state.values))
            for step in self.training_rounds("probe", {"head": network.head}, epoch_cost=cost)
        ]
        if not (training and self.settings.standardise):
            return training
        moments = Round(
            number=0,
            task="moments",
            title=f"{self.name} (moments)",
            models={},
            outputs=Outputs(summed={"mean": (network.features,), "square": ()}),
            reducer=self.average,
            work=INFERENCE_COST,
            conclude=self._fix_scale,
            trains=False,
        )
        return [moments, *training]

    def frozen(self) -> dict[str, nn.Module]:
        return {"encoder": self.federation.network.backbone}

    def _fix_scale(self, step: Round, outcome: Outcome) -> None:
        mean, square = outcome.statistics["mean"], outcome.statistics["square"]
        scale = standard_scale(float(square - mean @ mean))
        self.state.values |= {"centre": mean.tolist(), "scale": scale}
        if not self.federation.settings.model.source:
            # Its random weights were drawn for features of another scale.
            for parameter in self.federation.network.head.parameters():
                nn.init.zeros_(parameter)
