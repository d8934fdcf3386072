"""The baselines that train in one phase. A `ramp` is a share of the phase's rounds."""

from typing import Annotated, Literal

from pydantic import Field

from fedltf_core.errors import SettingsError
from fedltf_core.settings.blocks import Fraction, NonNegative
from fedltf_core.settings.phases.base import (
    AugmentedSettings,
    PhaseSettings,
    Run,
    TwoLossSettings,
)


class SupervisedSettings(AugmentedSettings):
    """FedAvg (McMahan et al., 2017): cross-entropy on the given labels."""

    can_be_replayed = True

    type: Literal["supervised"]


class FedProxSettings(PhaseSettings):
    """FedProx (Li et al., 2020). `mu` weighs the proximal term."""

    type: Literal["fedprox"]
    mu: NonNegative


class SymmetricSettings(TwoLossSettings):
    """Symmetric cross-entropy (Wang et al., 2019). `log_zero` stands for log 0, their A."""

    can_be_replayed = True

    type: Literal["symmetric_ce"]
    log_zero: Annotated[float, Field(lt=0)]

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if missing := super().requirement(key, name, run):
            return missing
        return f"{name}.beta above 0" if key == "log_zero" and self.beta == 0 else None


class CoteachingSettings(PhaseSettings):
    """Co-teaching (Han et al., 2018). `forget_rate` is the share of a batch that is dropped."""

    views = 2
    sends = "the weights of two networks, and the mean loss"

    type: Literal["coteaching"]
    forget_rate: Fraction | None
    ramp: Fraction

    def derived_values(self, name: str, run: Run) -> dict[str, object]:
        """Take the nominal noise rate as the forget rate, where all the noise is synthetic."""
        if self.forget_rate is not None:
            return {}
        if not run.data.has_clean_labels:
            raise SettingsError(
                f"{run.method} must be told the share of wrong labels, which is not known "
                f"for data={run.data.type}. Give your estimate, as in {name}.forget_rate=0.2; "
                "a run of method=fedltf ends with one."
            )
        return {"forget_rate": run.noise.nominal_rate}

    def oracle_notes(self, name: str, run: Run) -> list[str]:
        return [f"{run.method} is told the noise rate: {name}.forget_rate={self.forget_rate:g}."]


class FedLsrSettings(PhaseSettings):
    """FedLSR (Jiang et al., 2022), in the `form` of its paper or of its published code."""

    views = 2

    type: Literal["fedlsr"]
    form: Literal["code", "paper"]
    gamma: NonNegative
    entropy_weight: NonNegative
    ramp: Fraction

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if missing := super().requirement(key, name, run):
            return missing
        return f"{name}.form=code" if key == "entropy_weight" and self.form != "code" else None
