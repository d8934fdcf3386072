"""Run the `train` function of a user's method. `Site`'s public names are public interface."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from client_app.job import Job
from client_app.site.node import approved_file
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import load_code, run_source
from fedltf_core.training.loop import RowLearner
from fedltf_core.wire.protocol import TaskResult


class Site:
    """One site in one round. docs/add-a-method.md describes each name."""

    def __init__(self, job: Job) -> None:
        self.network = job.models.network()
        self.labels = job.train_set.all_labels()
        self.reviewed = job.train_set.reviewed.clone()
        self.round, self.rounds = job.order.round, job.phase(PluginSettings).rounds
        self.generator = job.generator("own")
        self.memory = {
            name: torch.tensor(array, device=job.hardware.device)
            for name, array in (job.state.load() or {}).items()
        }
        self._job = job
        self._loss: float | None = None

    def pixels(self, rows: Tensor) -> Tensor:
        return self._job.train_set.pixels(rows)

    def logits(self, rows: Tensor) -> Tensor:
        return self._job.train_set.forward(self.network, rows)

    def outputs(self, module: nn.Module) -> Tensor:
        return self._job.train_set.outputs(module)

    def fit(self, batch_loss: Callable[[Tensor], Tensor], also: Iterable[nn.Module] = ()) -> None:
        def per_image(rows: Tensor) -> Tensor:
            losses = batch_loss(rows)
            if not losses.requires_grad:
                raise ValueError("the loss has no gradient; build it from site.logits")
            return losses.expand(len(rows))  # A batch's mean is as good.

        trained = nn.ModuleList([self.network, *also]).to(self._job.hardware.device)
        self._loss = self._job.train(RowLearner(trained, per_image), cpu_rows=True)


def run_plugin(job: Job) -> TaskResult:
    """Call the user's `train`, check what it returns, and keep `site.memory`."""
    settings, site = job.phase(PluginSettings), Site(job)
    if job.node and job.node.installed:
        code = run_source(settings, *approved_file(settings, job.node))
    else:
        code = load_code(settings, job.order.settings.config_dir)
    reported = code.train(site, **settings.options) or {}
    if site._loss is None:
        raise ValueError(f"train in {settings.code}.py must call site.fit")
    if not isinstance(reported, dict) or reported.keys() != set(settings.reports):
        raise ValueError(
            f"train in {settings.code}.py must return a dict with the keys in "
            f"{job.order.phase}.reports, which are {list(settings.reports)}"
        )
    job.state.save({name: _as_array(name, value) for name, value in site.memory.items()})
    numbers = {name: float(value) for name, value in reported.items()}
    return job.result({"network": site.network}, loss=site._loss, **numbers)


def _as_array(name: str, value: object) -> NDArray[Any]:
    if not isinstance(value, Tensor):
        raise TypeError(f"site.memory holds only tensors, and {name} is a {type(value).__name__}")
    return value.detach().cpu().numpy().copy()
