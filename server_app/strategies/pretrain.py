"""Stage 1: the online network travels. A target or a queue stays at its site."""

from dataclasses import replace

from fedltf_core.models.online import OnlineNetwork
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.settings.schema import Settings
from server_app.rounds.round import Outcome, Outputs, Round
from server_app.strategies.base import PhaseStrategy

_COLLAPSED_BELOW = 0.1


class PretrainStrategy(PhaseStrategy):
    """Self-supervised rounds, and then one that measures BatchNorm statistics on plain images."""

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
