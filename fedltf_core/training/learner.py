"""What a method supplies to the training loop: a module and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from fedltf_core.training.winograd import winograd_layers

Batch = Mapping[str, Tensor]  # A step's rows, draws and constants by name, all on the device.


class Learner(ABC):
    """A module and its loss. One learner serves every site and round of a phase.

    A CUDA graph repeats the kernels of one call to `loss` and `after_step`, and none of their
    Python. So whatever differs between sites, rounds or steps must come in the batch. They may
    not read a value back, draw on the CPU, or make a shape that depends on the data.

    Attributes:
        module: Its parameters are trained, except those with `requires_grad=False`.
        lr_factors: Multiply the learning rate for some of its parameters.
        eval_layers: Those of its layers that stay in eval mode while it trains.
        measures: Detached scalars that `loss` sets in every step. A round reports their means.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.lr_factors: dict[Tensor, float] = {}
        self.eval_layers: list[nn.Module] = []
        self.measures: dict[str, Tensor] = {}

    @abstractmethod
    def loss(self, batch: Batch) -> Tensor:
        """Return one loss per row, shape (batch,). The batch's tensors must stay as they are."""

    def freeze_batch_norm(self) -> None:
        norms = nn.BatchNorm1d | nn.BatchNorm2d
        self.eval_layers = [layer for layer in self.module.modules() if isinstance(layer, norms)]

    def before_epoch(self) -> None:
        """Act before each epoch. No graph records this."""
        return

    def after_step(self) -> None:
        """Act after each optimiser step."""
        return

    def other_state(self) -> list[Tensor]:
        """List the tensors outside `module` that a step changes. It must do so in place."""
        return []

    @contextmanager
    def training(self) -> Iterator[None]:
        """Set the layers up for training, inside the block only."""
        with training_mode(self.module), winograd_layers(self.module):
            for layer in self.eval_layers:
                layer.eval()
            yield


@contextmanager
def training_mode(module: nn.Module) -> Iterator[None]:
    """Put every layer in training mode, inside the block only."""
    before = [(layer, layer.training) for layer in module.modules()]
    module.train()
    try:
        yield
    finally:
        for layer, training in before:
            layer.training = training
