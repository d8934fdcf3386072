"""The settings of a run, with their types and ranges. The defaults are in conf/."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field

from fedltf_core.settings.blocks import (
    Block,
    assign,
)
from fedltf_core.settings.groups import (
    AggregatorSettings,
    DataSettings,
    ExecutionSettings,
    FederationSettings,
    ModelSettings,
    NoiseSettings,
    PartitionSettings,
    PrivacySettings,
    RaySettings,
    ReportSettings,
    SslSettings,
)
from fedltf_core.settings.phases import AnyPhase, Phase

_DEPLOYED_ROUND_SECONDS = 3600

PhaseT = TypeVar("PhaseT", bound=Phase)


class Settings(Block):
    """One run, resolved: paths are absolute, and `phases` is in running order.

    `overrides` are those that began it. `named` has the keys that the user gave.
    The others may be changed to suit the data. `keep_better_phase` hands over an earlier phase's
    model if the last one's is clearly worse on held-out labels.
    """

    preset: str
    method: str
    seed: Annotated[int, Field(ge=0)]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
    precision: Literal["auto", "fp32", "bf16"]
    runtime: Literal["inprocess", "ray", "deploy"]
    output_dir: Path
    data: DataSettings
    partition: PartitionSettings
    noise: NoiseSettings
    model: ModelSettings
    ssl: SslSettings
    aggregator: AggregatorSettings
    federation: FederationSettings
    phases: dict[str, AnyPhase]
    privacy: PrivacySettings = PrivacySettings()
    execution: ExecutionSettings = ExecutionSettings()
    ray: RaySettings = RaySettings()
    deployment: Path | None = None
    config_dir: Path | None = None
    report: ReportSettings = ReportSettings()
    tensorboard: bool = False
    keep_better_phase: bool = False
    overrides: tuple[str, ...] | None = None
    named: tuple[str, ...] = ()
    resumed: bool = False

    @property
    def sites_bring_data(self) -> bool:
        return self.runtime == "deploy" and self.data.type == "sites"

    @property
    def is_private(self) -> bool:
        """Whether the run gives differential privacy."""
        return self.privacy.epsilon is not None

    @property
    def classifier_phases(self) -> list[str]:
        """The names of the phases that train a classifier, leaving out those with no rounds."""
        return [n for n, phase in self.phases.items() if phase.rounds and not phase.self_supervised]

    @property
    def backbone_is_frozen(self) -> bool:
        """Whether no phase trains the backbone, so that a later run may want its features again."""
        return not any(phase.backbone_batch_size for phase in self.phases.values())

    @property
    def sums_features(self) -> bool:
        """Whether the sites send exact sums of their features, for the probe of fedltf_plus."""
        probes = [self.phases[name].type == "ridge" for name in self.classifier_phases]
        return any(probes) and not self.is_private

    @property
    def holds_out_beside_a_test_set(self) -> bool:
        """Neither phases nor thresholds are ever chosen on a test set."""
        named = any(each.startswith("data.holdout=") for each in self.overrides or ())
        return self.keep_better_phase or named

    @property
    def ends_with_folds(self) -> bool:
        """Whether the model is that of a probe which scores every image out of fold."""
        last = [self.phases[name] for name in self.classifier_phases[-1:]]
        return any(phase.type == "ridge" for phase in last) and not self.is_private

    @property
    def scored_by_folds(self) -> bool:
        """Whether those folds give the run's score, in place of a holdout."""
        return self.ends_with_folds and not self.data.holdout

    @property
    def round_timeout(self) -> float | None:
        """Seconds. A simulation waits for ever unless it is given a limit."""
        usual = _DEPLOYED_ROUND_SECONDS + (self.federation.patience or 0)
        return self.federation.round_timeout or (usual if self.runtime == "deploy" else None)

    def fixes(self, key: str) -> bool:
        """Tell whether a key must keep its value, even if another would suit the data better."""
        return self.resumed or key in self.named

    def phases_before(self, name: str) -> Sequence[Phase]:
        return list(self.phases.values())[: list(self.phases).index(name)]

    def phases_of(self, kind: type[PhaseT]) -> dict[str, PhaseT]:
        return {name: phase for name, phase in self.phases.items() if isinstance(phase, kind)}

    def as_written(self) -> dict[str, Any]:
        """Return the settings keyed as overrides name them, each phase a top-level block."""
        values = self.model_dump(mode="json", exclude_unset=True, exclude={"named", "resumed"})
        phases = values.pop("phases")
        return {**values, "phases": list(phases), **phases}

    @classmethod
    def from_written(cls, written: Mapping[str, Any]) -> Self:
        """Validate what `as_written` returns."""
        values = dict(written)
        values["phases"] = {name: values.pop(name) for name in values["phases"]}
        return cls.model_validate(values)

    def with_values(self, values: Mapping[str, object]) -> Self:
        """Return a copy with other values, keyed as overrides name them."""
        written = {**self.as_written(), "named": self.named, "resumed": self.resumed}
        for key, value in values.items():
            assign(written, key, value)
        return self.from_written(written)
