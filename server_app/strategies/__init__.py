"""The server's side of each kind of phase, in a file named as in settings/phases/."""

from fedltf_core.settings import phases
from server_app.strategies.base import PhaseStrategy, SupervisedStrategy
from server_app.strategies.baselines import CoteachingStrategy
from server_app.strategies.fedcorr import (
    FedCorrFinetuneStrategy,
    FedCorrPreprocessStrategy,
    FedCorrTrainStrategy,
)
from server_app.strategies.feddual import FedDualStrategy
from server_app.strategies.fedltf import FinetuneStrategy, PretrainStrategy, ProbeStrategy
from server_app.strategies.fedltf_plus import CorrectedStrategy, RidgeStrategy
from server_app.strategies.fednoro import FedNoRoStrategy
from server_app.strategies.plugin import PluginStrategy
from server_app.transport.query import Federation

# A kind that is not listed simply averages the whole network.
_STRATEGIES: dict[type[phases.Phase], type[PhaseStrategy]] = {
    phases.PretrainSettings: PretrainStrategy,
    phases.ProbeSettings: ProbeStrategy,
    phases.FinetuneSettings: FinetuneStrategy,
    phases.RidgeSettings: RidgeStrategy,
    phases.CorrectedSettings: CorrectedStrategy,
    phases.CoteachingSettings: CoteachingStrategy,
    phases.FedCorrPreprocessSettings: FedCorrPreprocessStrategy,
    phases.FedCorrFinetuneSettings: FedCorrFinetuneStrategy,
    phases.FedCorrTrainSettings: FedCorrTrainStrategy,
    phases.FedNoRoSettings: FedNoRoStrategy,
    phases.FedDualSettings: FedDualStrategy,
    phases.PluginSettings: PluginStrategy,
}


def strategy_for(name: str, federation: Federation) -> PhaseStrategy:
    """Make the strategy of the named phase."""
    kind = type(federation.settings.phases[name])
    return _STRATEGIES.get(kind, SupervisedStrategy)(name, federation)
