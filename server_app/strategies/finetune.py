"""Stage 3: the stage-2 model is both the frozen teacher and the student's start."""

from torch import nn

from fedltf_core.settings.phases import FinetuneSettings
from server_app.strategies.supervised import SupervisedStrategy


class FinetuneStrategy(SupervisedStrategy):
    settings: FinetuneSettings

    def metrics(self) -> tuple[str, ...]:
        return ("loss",) if self.settings.relabel_above is None else ("loss", "relabelled")

    def frozen(self) -> dict[str, nn.Module]:
        return {"teacher": self.federation.network} if self.settings.has_teacher else {}
