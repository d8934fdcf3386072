"""The three stages of FedCorr (Xu et al., 2022)."""

from typing import Literal

from fedltf_core.settings.blocks import Fraction, NonNegative
from fedltf_core.settings.phases.base import (
    STATEFUL_AGGREGATORS,
    UNWEIGHTED_AGGREGATORS,
    Phase,
    PhaseSettings,
)


class MixupSettings(PhaseSettings):
    """What the three stages share. `mixup` is the parameter of its Beta distribution."""

    mixup: NonNegative


class FedCorrPreprocessSettings(MixupSettings):
    """Stage 1: find the noisy sites by local intrinsic dimension, and relabel there."""

    unfit_aggregators = (*UNWEIGHTED_AGGREGATORS, *STATEFUL_AGGREGATORS)
    unfit_because = "its sites train one at a time"
    reads_each_site = "weights, and its share of wrong labels"
    sends = f"{Phase.sends}, the predictions' intrinsic dimension, and the share of wrong labels"

    type: Literal["fedcorr_preprocess"]
    proximal: NonNegative
    relabel_share: Fraction
    relabel_above: Fraction


class FedCorrFinetuneSettings(MixupSettings):
    """Stage 2: train on the sites whose estimated noise rate is at most `clean_up_to`."""

    unfit_aggregators = UNWEIGHTED_AGGREGATORS
    unfit_because = "it may find only one clean site"
    must_follow = "fedcorr_preprocess"
    sends = f"{Phase.sends}, and the share relabelled"
    continues = True

    type: Literal["fedcorr_finetune"]
    clean_up_to: Fraction
    relabel_above: Fraction


class FedCorrTrainSettings(MixupSettings):
    """Stage 3: all sites train on the corrected labels."""

    sends = f"{Phase.sends}, and the share relabelled"
    continues = True

    type: Literal["fedcorr_train"]
