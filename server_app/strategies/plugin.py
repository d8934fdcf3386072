"""A user's method. Its file may say how much each reply counts."""

import math
from functools import cached_property
from types import ModuleType

from fedltf_core.errors import RunError
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import load_code
from fedltf_core.wire.protocol import Report
from server_app.strategies.supervised import SupervisedStrategy
from server_app.transport.site_registry import Site


class PluginStrategy(SupervisedStrategy):
    settings: PluginSettings

    @cached_property
    def _code(self) -> ModuleType:
        return load_code(self.settings, self.federation.settings.config_dir)

    def metrics(self) -> tuple[str, ...]:
        return ("loss", *self.settings.reports)

    def weight(self, site: Site, report: Report) -> float:
        if not hasattr(self._code, "weigh"):
            return report.images
        reported = {name: float(value) for name, value in report.statistics.items()}
        where = f"weigh in {self.settings.code}.py"
        try:
            weight = float(self._code.weigh(report.images, reported, **self.settings.options))
        except Exception as error:
            raise RunError(f"{where} failed for {site.name}. Correct it: {error!r}") from error
        if not 0 < weight < math.inf:
            raise RunError(f"{where} gave {weight} for {site.name}. Return a number above 0.")
        return weight
