"""Stage 1: the online network travels. A target or a queue stays at its site."""

from fedltf_core.models.online import OnlineNetwork
from fedltf_core.seeds import seeded_initialisation
from fedltf_core.settings.phases import PretrainSettings
from fedltf_core.wire.protocol import Statistics
from server_app.rounds.round import Round
from server_app.strategies.base import PhaseStrategy

COLLAPSED = "Stage 1 collapsed"
_COLLAPSED_BELOW = 0.1


class PretrainStrategy(PhaseStrategy):
    settings: PretrainSettings
    classifies = needs_labels = False

    def plan_rounds(self) -> list[Round]:
        network, run = self.federation.network, self.federation.settings
        if self.federation.model.pretrained and not self.settings.rounds:
            return []  # Frozen as it came, statistics included.
        with seeded_initialisation(run.seed, "heads", self.name):
            online = OnlineNetwork(network, self.settings, run.ssl)
        online.to(network.head.weight.device)
        training = self.training_rounds(
            run.ssl.type,
            {"online": online},
            metrics=("loss", "spread"),
        )
        # Also after zero rounds, so that a random encoder is a fair control.
        calibration = Round(
            len(training) + 1,
            "calibrate",
            {"encoder": network.backbone},
            {},
            work=0.1,
            trains=False,
        )
        return [*training, calibration]

    def review(self, step: Round, statistics: Statistics) -> list[str]:
        if not step.trains:
            return []
        spread = float(statistics["spread"])
        was_collapsed, self.state["collapsed"] = (
            self.state.get("collapsed"),
            spread < _COLLAPSED_BELOW,
        )
        if was_collapsed or spread >= _COLLAPSED_BELOW:
            return []
        slower = f", or raise {self.name}.target_momentum"
        if self.settings.requirement("target_momentum", self.name, self.federation.settings):
            slower = ""
        return [
            f"{COLLAPSED} in round {step.number}: all images get nearly the same features "
            f"(spread {spread:.3f}). Lower {self.name}.lr or {self.name}.weight_decay{slower}."
        ]
