"""Stage 3 of fedltf_plus. With `blocks`, only the network's last blocks and its head travel."""

from functools import cached_property

from torch import nn

from fedltf_core.models.pretrained.blocks import Parts, split_network
from fedltf_core.settings.phases import CorrectedSettings
from server_app.rounds.round import Round
from server_app.strategies.supervised import SupervisedStrategy


class CorrectedStrategy(SupervisedStrategy):
    settings: CorrectedSettings
    even_classes = None

    def plan_rounds(self) -> list[Round]:
        if self._parts is None:
            return super().plan_rounds()
        return self.training_rounds(self.settings.type, {"last": self._parts.last})

    def frozen(self) -> dict[str, nn.Module]:
        return {"early": self._parts.early} if self._parts else {}

    @cached_property
    def _parts(self) -> Parts | None:
        blocks = self.settings.rounds and self.settings.blocks
        return split_network(self.federation.network, blocks) if blocks else None
