"""The local training loop. A task supplies only its learner."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from fedltf_core.progress import report_progress
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.training import lanes
from fedltf_core.training.capture import Replayer
from fedltf_core.training.inputs import InputBuffers, Inputs
from fedltf_core.training.learner import Batch, Learner
from fedltf_core.training.optimiser import Optimiser


class TrainingStep:
    """The one training loop: a learner, with the buffers of its optimiser and its inputs.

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
