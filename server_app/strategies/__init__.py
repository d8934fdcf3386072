"""The server's side of each kind of phase, by the `type` that a method file gives it."""

from server_app.strategies.base import PhaseStrategy
from server_app.strategies.baselines.coteaching import CoteachingStrategy
from server_app.strategies.baselines.fedcorr import (
    FedCorrFinetuneStrategy,
    FedCorrPreprocessStrategy,
    FedCorrTrainStrategy,
)
from server_app.strategies.baselines.feddual import FedDualStrategy
from server_app.strategies.baselines.fednoro import FedNoRoStrategy
from server_app.strategies.finetune import FinetuneStrategy
from server_app.strategies.plugin import PluginStrategy
from server_app.strategies.pretrain import PretrainStrategy
from server_app.strategies.probe import ProbeStrategy
from server_app.strategies.ridge import RidgeStrategy
from server_app.strategies.supervised import SupervisedStrategy

STRATEGIES: dict[str, type[PhaseStrategy]] = {
    "pretrain": PretrainStrategy,
    "probe": ProbeStrategy,
    "finetune": FinetuneStrategy,
    "ridge": RidgeStrategy,
    "corrected": SupervisedStrategy,
    "supervised": SupervisedStrategy,
    "fedprox": SupervisedStrategy,
    "symmetric_ce": SupervisedStrategy,
    "coteaching": CoteachingStrategy,
    "fedlsr": SupervisedStrategy,
    "fedcorr_preprocess": FedCorrPreprocessStrategy,
    "fedcorr_finetune": FedCorrFinetuneStrategy,
    "fedcorr_train": FedCorrTrainStrategy,
    "fednoro_warmup": SupervisedStrategy,
    "fednoro_train": FedNoRoStrategy,
    "feddual": FedDualStrategy,
    "own": PluginStrategy,
}
