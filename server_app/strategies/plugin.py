"""A user's method. Its file may say how much each reply counts."""

import math
from dataclasses import replace
from functools import partial
from types import ModuleType

from fedltf_core.errors import RunError
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import load_code
from fedltf_core.wire.protocol import TaskResult
from server_app.rounds import Round
from server_app.strategies.base import SupervisedStrategy
from server_app.transport.site_registry import Participant


class PluginStrategy(SupervisedStrategy):
    settings: PluginSettings

    def metrics(self) -> tuple[str, ...]:
        return ("loss", *self.settings.reports)

    def plan_rounds(self) -> list[Round]:
        rounds = super().plan_rounds()
        code = load_code(self.settings, self.federation.settings.config_dir)
        if not hasattr(code, "weigh"):
            return rounds
        reducer = replace(self.average, weight=partial(self._weight, code))
        return [  # `weigh` reads each site's numbers.
            replace(
                step, reducer=reducer, outputs=replace(step.outputs, per_site=step.outputs.summed)
            )
            for step in rounds
        ]

    def _weight(self, code: ModuleType, site: Participant, result: TaskResult) -> float:
        reported = {name: float(value) for name, value in result.statistics.items()}
        where = f"weigh in {self.settings.code}.py"
        try:
            weight = float(code.weigh(result.images, reported, **self.settings.options))
        except Exception as error:
            raise RunError(f"{where} failed for {site.name}. Correct it: {error!r}") from error
        if not 0 < weight < math.inf:
            raise RunError(f"{where} gave {weight} for {site.name}. Return a number above 0.")
        return weight
