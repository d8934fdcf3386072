"""The settings of each kind of phase, a module for each family of methods.

To add a kind, subclass `PhaseSettings` (or `Phase`, if it takes no gradient steps), give it a
`type`, override the rules that differ, and add it to `AnyPhase`.
"""

from typing import Annotated, get_args

from pydantic import Field

from fedltf_core.settings.phases.base import (
    UNWEIGHTED_AGGREGATORS,
    AugmentSettings,
    Phase,
    PhaseSettings,
)
from fedltf_core.settings.phases.baselines import (
    CoteachingSettings,
    FedLsrSettings,
    FedProxSettings,
    SupervisedSettings,
    SymmetricSettings,
)
from fedltf_core.settings.phases.fedcorr import (
    FedCorrFinetuneSettings,
    FedCorrPreprocessSettings,
    FedCorrTrainSettings,
    MixupSettings,
)
from fedltf_core.settings.phases.feddual import FedDualSettings
from fedltf_core.settings.phases.fedltf import (
    FinetuneSettings,
    PretrainSettings,
    ProbeSettings,
)
from fedltf_core.settings.phases.fedltf_plus import CorrectedSettings, RidgeSettings
from fedltf_core.settings.phases.fednoro import FedNoRoSettings, FedNoRoWarmupSettings
from fedltf_core.settings.phases.plugin import PluginSettings

__all__ = [
    "PHASE_KEYS",
    "UNWEIGHTED_AGGREGATORS",
    "AnyPhase",
    "AugmentSettings",
    "CorrectedSettings",
    "CoteachingSettings",
    "FedCorrFinetuneSettings",
    "FedCorrPreprocessSettings",
    "FedCorrTrainSettings",
    "FedDualSettings",
    "FedLsrSettings",
    "FedNoRoSettings",
    "FedNoRoWarmupSettings",
    "FedProxSettings",
    "FinetuneSettings",
    "MixupSettings",
    "Phase",
    "PhaseSettings",
    "PluginSettings",
    "PretrainSettings",
    "ProbeSettings",
    "RidgeSettings",
    "SupervisedSettings",
    "SymmetricSettings",
]

AnyPhase = Annotated[
    PretrainSettings
    | ProbeSettings
    | FinetuneSettings
    | RidgeSettings
    | CorrectedSettings
    | SupervisedSettings
    | FedProxSettings
    | SymmetricSettings
    | CoteachingSettings
    | FedLsrSettings
    | FedCorrPreprocessSettings
    | FedCorrFinetuneSettings
    | FedCorrTrainSettings
    | FedNoRoWarmupSettings
    | FedNoRoSettings
    | FedDualSettings
    | PluginSettings,
    Field(discriminator="type"),
]

# By type: the keys that a method's file may give such a phase.
PHASE_KEYS = {
    get_args(kind.model_fields["type"].annotation)[0]: [
        field.alias or name for name, field in kind.model_fields.items()
    ]
    for kind in get_args(get_args(AnyPhase)[0])
}
