"""The local training loop and its optimiser. A task supplies only its learner."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedltf_core.events import report_progress
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.training import lanes
from fedltf_core.training.graphs import Replayer
from fedltf_core.training.learner import Batch, InputBuffers, Inputs, Learner

_LAYER_GROUPS = 10  # Each costs a call to the fused kernel in every step.


def layer_decay_factors(module: nn.Module, decay: float) -> dict[Tensor, float]:
    """Give the last tenth of the layers the whole rate, and each earlier tenth `decay` as much.

    Layers count in the order in which the module lists them, which is nearly always their depth.
    """
    layers = [found for each in module.modules() if (found := [*each.parameters(recurse=False)])]
    return {
        parameter: decay ** (_LAYER_GROUPS * place // len(layers))
        for place, layer in enumerate(reversed(layers))
        for parameter in layer
    }


class Optimiser:
    """The phase's optimiser. A parameter gets moments with its first gradient, and they start at 0.

    Its classes import the compiler, which costs a deployed site a second or more for every message,
    and their bookkeeping outweighs the step itself on a small layer.

    Args:
        lr_factors: Multiply the learning rate for some parameters. The others have 1.
    """

    def __init__(
        self,
        module: nn.Module,
        settings: PhaseSettings,
        lr: float,
        lr_factors: Mapping[Tensor, float] | None = None,
    ) -> None:
        self._settings, device = settings, next(module.parameters()).device
        self._fused = device.type in ("cpu", "cuda")
        self._groups: dict[float, list[Tensor]] = defaultdict(list)
        for each in module.parameters():
            self._groups[(lr_factors or {}).get(each, 1.0)].append(each)
        # A CUDA graph would keep a number for good. CUDA's kernels read fp32, and a CPU's fp64.
        dtype, home = (torch.float32, device) if device.type == "cuda" else (torch.float64, "cpu")
        self._rates = {factor: torch.zeros((), dtype=dtype, device=home) for factor in self._groups}
        self._states: dict[Tensor, list[Tensor]] = {}
        self.reset(lr)

    def reset(self, lr: float) -> None:
        """Become a new optimiser with this learning rate, in the same buffers."""
        for factor, rate in self._rates.items():
            rate.fill_(lr * factor)
        if buffers := [each for state in self._states.values() for each in state]:
            torch._foreach_zero_(buffers)

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have a gradient, and clear it."""
        for factor, group in self._groups.items():
            if parameters := [each for each in group if each.grad is not None]:
                self._update(parameters, self._rates[factor])
            for each in parameters:
                each.grad = None

    def _update(self, parameters: list[Tensor], rate: Tensor) -> None:
        settings = self._settings
        gradients: list[Any] = [each.grad for each in parameters]
        states: list[Any] = [list(x) for x in zip(*map(self._state, parameters), strict=True)]
        lr: Any = rate if self._fused else rate.item()
        if settings.optimizer == "adam":
            moments, squares, steps = states
            adam(
                parameters, gradients, moments, squares, [], steps,
                lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=settings.weight_decay,
                fused=self._fused, amsgrad=False, maximize=False,
            )  # fmt: skip
        else:
            sgd(
                parameters, gradients, states[0] if states else [None] * len(parameters),
                lr=lr, momentum=settings.momentum, weight_decay=settings.weight_decay,
                fused=self._fused, dampening=0, nesterov=False, maximize=False,
            )  # fmt: skip

    def _state(self, parameter: Tensor) -> list[Tensor]:
        """Return Adam's two moments and its count of steps, or SGD's momentum if it has any."""
        if (state := self._states.get(parameter)) is None:
            if self._settings.optimizer == "adam":
                steps = torch.zeros((), device=parameter.device if self._fused else "cpu")
                state = [torch.zeros_like(parameter), torch.zeros_like(parameter), steps]
            else:
                state = [torch.zeros_like(parameter)] if self._settings.momentum else []
            self._states[parameter] = state
        return state


class TrainingStep:
    """The one training loop: a learner, with the buffers of its optimiser and its inputs.

    `torch.compile` is not used, because it does not speed up the small networks on a CPU.

    With `graphs`, which is the setting `execution.graphs`, a full batch on CUDA is replayed. A
    short one runs plainly, while the GPU still has replays to do.

    Attributes:
        notes: Why the latest round gave up on graphs, if it did.
    """

    def __init__(
        self,
        learner: Learner,
        settings: PhaseSettings,
        device: torch.device,
        graphs: bool | Literal["auto"] = False,
    ) -> None:
        self.learner, self._settings = learner, settings
        self.notes: list[str] = []
        self._optimiser = Optimiser(learner.module, settings, 0, learner.lr_factors)
        self._buffers = InputBuffers(settings.batch_size, device)
        self._replayer = Replayer(device, graphs)

    def train(self, inputs: Inputs, *, lr: float, generator: torch.Generator) -> dict[str, float]:
        """Train for one round, from the learner's present weights and with a reset optimiser.

        Args:
            generator: Decides the order of the rows.

        Returns:
            The mean `loss`, and the mean of each of the learner's measures.
        """
        settings, results, seen = self._settings, list[Tensor](), 0
        self._optimiser.reset(lr)
        self.notes = []
        with self.learner.training():
            for number in range(settings.local_epochs):
                self.learner.before_epoch()
                epoch = shuffled_batches(inputs.images, settings.batch_size, generator)
                epoch = epoch[: settings.max_batches]
                for step, batch in enumerate(self._buffers.batches(inputs, epoch)):
                    done = (number + step / len(epoch)) / settings.local_epochs
                    report_progress("training", done)
                    is_full = len(epoch[step]) == settings.batch_size
                    if is_full and not results:
                        self._record(batch, lr)
                    replay = self._replayer.replay if is_full else None
                    results.append(replay().clone() if replay else self._step(batch))
                    lanes.step_queued()
                seen += sum(map(len, epoch))
        lanes.await_steps()
        losses, *measures = torch.stack(results, dim=1).cpu()  # The round's one read.
        means = zip(self.learner.measures, measures, strict=True)
        return {"loss": losses.sum().item() / seen} | {n: each.mean().item() for n, each in means}

    def _step(self, batch: Batch) -> Tensor:
        """Return the summed loss and then the measures, shape (1 + measures,)."""
        losses = self.learner.loss(batch)
        if "weights" in batch:
            losses = losses * batch["weights"]
        if losses.requires_grad:  # A selector may have kept no image.
            torch.autograd.backward(losses.mean())
            self._optimiser.step()
        self.learner.after_step()
        return torch.stack([losses.detach().sum(), *self.learner.measures.values()])

    def _record(self, batch: Batch, lr: float) -> None:
        step, reset = partial(self._step, batch), partial(self._optimiser.reset, lr)
        self.notes += self._replayer.record(step, batch, self.learner, reset)


class RowLearner(Learner):
    """A learner whose loss looks its own data up by the batch's `rows`, so it is never replayed.

    Any `weights`, shape (images,), multiply the losses.
    """

    def __init__(self, module: nn.Module, batch_loss: Callable[[Tensor], Tensor]) -> None:
        super().__init__(module)
        self._batch_loss = batch_loss
        self.weights: Tensor | None = None

    def loss(self, batch: Batch) -> Tensor:
        rows = batch["rows"].clone()  # The next step overwrites the buffer.
        losses = self._batch_loss(rows)
        return losses if self.weights is None else losses * self.weights[rows]


def train_locally(
    learner: RowLearner,
    *,
    images: int,
    settings: PhaseSettings,
    round_number: int,
    generator: torch.Generator,
    rows_on: torch.device | None = None,
) -> float:
    """Train one round with a step of its own, and return the mean loss.

    Args:
        round_number: Counts from 1, and places the round on the learning-rate schedule.
        rows_on: Where the row numbers go. Indexing a GPU's data from the CPU waits for the GPU.
    """
    device = rows_on or torch.device("cpu")
    inputs = Inputs(images, {"rows": torch.arange(images, device=device)})
    step = TrainingStep(learner, settings, device)
    return step.train(inputs, lr=settings.lr_in_round(round_number), generator=generator)["loss"]


def shuffled_batches(
    images: int, batch_size: int, generator: torch.Generator, device: torch.device | None = None
) -> list[Tensor]:
    """Return one epoch's batches of row numbers. A last lone row is dropped."""
    order = shuffled_rows(images, generator).to(device)
    return [rows for rows in order.split(batch_size) if len(rows) > 1]


def shuffled_rows(images: int, generator: torch.Generator) -> Tensor:
    """Shuffle the row numbers. BatchNorm needs two, so a lone image is paired with itself."""
    order = torch.randperm(images, generator=generator)
    return order.repeat(2) if images == 1 else order
