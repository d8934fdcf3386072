"""The two stages of FedNoRo (Wu et al., 2023)."""

import math
from typing import Literal

from fedltf_core.settings.blocks import Fraction, Positive
from fedltf_core.settings.phases.base import (
    UNWEIGHTED_AGGREGATORS,
    Phase,
    PhaseSettings,
)


class FedNoRoWarmupSettings(PhaseSettings):
    """Stage 1: the warm-up, whose losses tell the noisy sites from the clean ones."""

    type: Literal["fednoro_warmup"]


class FedNoRoSettings(PhaseSettings):
    """Stage 2: noisy sites distil from the global model, and weigh less in the mean."""

    unfit_aggregators = UNWEIGHTED_AGGREGATORS
    unfit_because = "it weights each site, and that aggregator counts all alike"
    reads_each_site = "weights, and its loss on each class"
    sends = f"{Phase.sends}, and the mean loss of each class"

    type: Literal["fednoro_train"]
    distillation: Fraction
    temperature: Positive
    ramp: Fraction

    def distillation_in_round(self, number: int) -> float:
        """Return the distillation loss's weight: a Gaussian ramp over `ramp` of the rounds."""
        return self.distillation * math.exp(-5 * (1 - self.ramped(number, self.ramp)) ** 2)
