"""The server's side of each kind of phase, in a file named as in settings/phases/."""

from fedltf_core.settings import phases
from server_app.strategies.base import PhaseStrategy
from server_app.strategies.baselines.coteaching import CoteachingStrategy
from server_app.strategies.baselines.fedcorr import (
    FedCorrFinetuneStrategy,
    FedCorrPreprocessStrategy,
    FedCorrTrainStrategy,
)
from server_app.strategies.baselines.feddual import FedDualStrategy
from server_app.strategies.baselines.fednoro import FedNoRoStrategy
from server_app.strategies.corrected import CorrectedStrategy
from server_app.strategies.finetune import FinetuneStrategy
from server_app.strategies.plugin import PluginStrategy
from server_app.strategies.pretrain import PretrainStrategy
from server_app.strategies.probe import ProbeStrategy
from server_app.strategies.ridge import RidgeStrategy
from server_app.strategies.supervised import SupervisedStrategy
from server_app.transport.federation import Federation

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
