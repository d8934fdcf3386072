"""The server's side of each kind of phase, by the `type` that a method file gives it."""

from server_app.strategies.base import PhaseStrategy
from server_app.strategies.finetune import FinetuneStrategy
from server_app.strategies.pretrain import PretrainStrategy
from server_app.strategies.probe import ProbeStrategy
from server_app.strategies.supervised import SupervisedStrategy

STRATEGIES: dict[str, type[PhaseStrategy]] = {
    "pretrain": PretrainStrategy,
    "probe": ProbeStrategy,
    "finetune": FinetuneStrategy,
    "supervised": SupervisedStrategy,
}
