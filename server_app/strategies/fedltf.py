"""The server's part in FedLTF's three stages."""

from dataclasses import replace

from torch import nn

from fedltf_core.models import standard_scale
from fedltf_core.models.online import OnlineNetwork
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.phases import FinetuneSettings, PretrainSettings, ProbeSettings
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.protocol import ProbeOptions
from server_app.rounds import INFERENCE_COST, Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy, SupervisedStrategy

_COLLAPSED_BELOW = 0.1


class PretrainStrategy(PhaseStrategy):
    """Self-supervised rounds, and then one that measures BatchNorm statistics on plain images.

    The online network travels. A target or a queue stays at its site.
    """

    settings: PretrainSettings

    def plan_rounds(self) -> list[Round]:
        network, run = self.federation.network, self.federation.settings
        if self.federation.model.pretrained and not self.settings.rounds:
            return []  # Frozen as it came, statistics included.
        with seeded_initialisation(run.seed, "heads", self.name):
            online = OnlineNetwork(network, self.settings, run.ssl)
        online.to(network.head.weight.device)
        training = self.training_rounds(
            run.ssl.type, {"online": online}, metrics=("loss", "spread")
        )
        # Also after zero rounds, so that a random encoder is a fair control.
        calibration = Round(
            number=len(training) + 1,
            task="calibrate",
            title=f"{self.name} (calibrate)",
            models={"encoder": network.backbone},
            outputs=Outputs(models=self.average.use_of_models),
            reducer=self.average,
            work=0.1,
            trains=False,
        )
        return [*(replace(step, conclude=self._watch_spread) for step in training), calibration]

    def _watch_spread(self, step: Round, outcome: Outcome) -> None:
        spread, values = outcome.metrics["spread"], self.state.values
        if has_collapsed(spread) and not values.get("collapsed"):
            settings = self.federation.settings
            outcome.warnings.append(collapse_warning(settings, self.name, step.number, spread))
        values["collapsed"] = has_collapsed(spread)


def has_collapsed(spread: float) -> bool:
    """Judge a round by the spread of its projections: 0 if all are alike, near 1 if unrelated."""
    return spread < _COLLAPSED_BELOW


def collapse_warning(settings: Settings, phase: str, number: int, spread: float) -> str:
    slower = f", or raise {phase}.target_momentum"
    if settings.phases[phase].requirement("target_momentum", phase, settings):
        slower = ""
    return (
        f"Stage 1 collapsed in round {number}: all images get nearly the same features "
        f"(spread {spread:.3f}). Lower {phase}.lr or {phase}.weight_decay{slower}."
    )


class ProbeStrategy(PhaseStrategy):
    """Stage 2: the encoder is frozen, and only the linear layer travels.

    With `standardise`, a first step measures the mean and the scale of the features.
    """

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


class FinetuneStrategy(SupervisedStrategy):
    settings: FinetuneSettings

    def metrics(self) -> tuple[str, ...]:
        return ("loss",) if self.settings.relabel_above is None else ("loss", "relabelled")

    def frozen(self) -> dict[str, nn.Module]:
        return {"teacher": self.federation.network} if self.settings.has_teacher else {}
