"""The phases that `fedltf_plus` puts in place of FedLTF's stages 2 and 3."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from fedltf_core.settings.blocks import Count
from fedltf_core.settings.phases.base import (
    STATEFUL_AGGREGATORS,
    UNWEIGHTED_AGGREGATORS,
    AugmentedSettings,
    Phase,
    Run,
    TwoLossSettings,
    Workload,
)

_RIDGE_PASSES, _RIDGE_MESSAGES = 2, 25
_LAST_BLOCKS_COST = 1 / 2  # Of a step of the whole network, if they are half of the backbone.


class RidgeSettings(Phase):
    """The probe on the frozen backbone's features.

    Attributes:
        ridge: The penalty on the squared weights; None lets the run choose it.
        learn_noise: Train through each site's transition matrix.
        weigh_sites: Give each site its own transition matrix and, if need be, its own class mix.
        balance: Weigh each class alike; `auto` does so if the classes' counts are uneven.
    """

    views = 0
    teaches_backbone_labels = False
    unfit_aggregators = (*UNWEIGHTED_AGGREGATORS, *STATEFUL_AGGREGATORS)
    unfit_because = "it adds up sums, not weights"
    has_private_form = True
    sends = (
        "sums of the images' features and of their products, counts of labels, and some 25 to 50 "
        "further sums, mostly gradients"
    )
    fits_probe = True
    scores_out_of_fold = True

    type: Literal["ridge"]
    ridge: Annotated[float, Field(ge=1e-3)] | None
    learn_noise: bool
    weigh_sites: bool
    balance: bool | Literal["auto"] = False

    @property
    def rounds(self) -> int:
        return 1

    def plan_cells(self) -> list[object]:
        return [self.rounds, "-", "-", "-", "L-BFGS"]

    def workload(self, site_images: Sequence[int], test_images: int, fraction: float) -> Workload:
        return Workload(0, _RIDGE_PASSES * sum(site_images), _RIDGE_MESSAGES * len(site_images))


class CorrectedSettings(TwoLossSettings, AugmentedSettings):
    """Fine-tuning that is corrected by each site's transition matrix, from the ridge probe.

    Attributes:
        layer_decay: The ratio of the learning rates of one tenth of the layers and of the next.
        blocks: How many of a pretrained backbone's last blocks train; None for all its layers.
        refresh: Take each image's posterior from the model in each step, and not from the probe.
    """

    must_follow = "ridge"
    can_be_replayed = True

    type: Literal["corrected"]
    dropout: Annotated[float, Field(ge=0, lt=1)]
    freeze_batch_norm: bool
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    blocks: Count | None = None
    refresh: bool = False

    @property
    def epoch_cost(self) -> float:
        return _LAST_BLOCKS_COST if self.blocks else 1

    def conflict(self, name: str, run: Run) -> str | None:
        if self.blocks and self.rounds and run.model.type != "pretrained":
            return (
                f"{name}.blocks keeps the early layers as they were pretrained, and "
                f"model={run.model.type} has no such layers. Drop it, or use model=pretrained."
            )
        return super().conflict(name, run)

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        if missing := super().requirement(key, name, run):
            return missing
        if key == "refresh" and self.refresh and self.beta == 0:
            return f"{name}.beta above 0"
        return None
