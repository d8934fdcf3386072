"""What each kind of phase needs of the rest of a run, and which of its keys can have effect."""

from collections.abc import Sequence

from fedltf_core.errors import SettingsError
from fedltf_core.settings.phases import (
    CorrectedSettings,
    CoteachingSettings,
    FedDualSettings,
    FedLsrSettings,
    FinetuneSettings,
    Phase,
    PluginSettings,
    PretrainSettings,
    RidgeSettings,
    SymmetricSettings,
)
from fedltf_core.settings.schema import UNWEIGHTED_AGGREGATORS, Settings

_GREY_DATA = ("sample", "mnist", "fashion_mnist")
_CLEAN_DATA = (*_GREY_DATA, "cifar10", "cifar100")
# By kind of phase: the aggregators that it cannot use, and why.
_UNFIT_AGGREGATORS = {
    "ridge": ((*UNWEIGHTED_AGGREGATORS, "momentum", "adam"), "it adds up sums, not weights"),
    "fedcorr_preprocess": (
        (*UNWEIGHTED_AGGREGATORS, "momentum", "adam"),
        "its sites train one at a time",
    ),
    "fedcorr_finetune": (UNWEIGHTED_AGGREGATORS, "it may find only one clean site"),
    "fednoro_train": (
        UNWEIGHTED_AGGREGATORS,
        "it weights each site, and that aggregator counts all alike",
    ),
}
_FIELDS_OF_A_ROUND = {
    *("format_version", "phase", "round", "seconds", "sites", "left_out"),
    *("loss", "test_accuracy", "clean_loss", "corrupted_loss"),
}
_MUST_FOLLOW = {"fedcorr_finetune": "fedcorr_preprocess", "corrected": "ridge"}


def with_noise_rate_told(settings: Settings) -> Settings:
    """Give Co-teaching the nominal rate, where all the noise is ours."""
    for name, phase in settings.phases.items():
        if not isinstance(phase, CoteachingSettings) or phase.forget_rate is not None:
            continue
        if settings.data.type not in _CLEAN_DATA:
            raise SettingsError(
                f"{settings.method} must be told the share of wrong labels, which is not known "
                f"for data={settings.data.type}. Give your estimate, as in {name}.forget_rate=0.2; "
                "a run of method=fedltf ends with one."
            )
        settings = settings.with_values({f"{name}.forget_rate": settings.noise.nominal_rate})
    return settings


def refuse_phase_conflicts(settings: Settings) -> None:
    phases = list(settings.phases.values())
    for position, (name, phase) in enumerate(settings.phases.items()):
        if conflict := _conflict(name, phase, phases[:position], settings):
            raise SettingsError(conflict)


def _conflict(name: str, phase: Phase, earlier: Sequence[Phase], settings: Settings) -> str | None:
    aggregator = settings.aggregator.in_phase(name).type
    unfit, why = _UNFIT_AGGREGATORS.get(phase.type, ((), ""))
    if aggregator in unfit and phase.rounds:
        fitting = [
            other
            for other, each in settings.phases.items()
            if aggregator not in _UNFIT_AGGREGATORS.get(each.type, ((),))[0]
        ]
        limit = f"Set aggregator.phases={','.join(fitting)}, or use" if fitting else "Use"
        return f"aggregator={aggregator} cannot serve the phase {name}: {why}. {limit} the mean."
    if (first := _MUST_FOLLOW.get(phase.type)) and [p.type for p in earlier[-1:]] != [first]:
        return f"The phase {name} must come straight after one of type {first}. Add that."
    weighs_two_losses = FinetuneSettings | CorrectedSettings | SymmetricSettings
    if isinstance(phase, weighs_two_losses) and phase.alpha == phase.beta == 0:
        return (
            f"{name}.alpha=0 and {name}.beta=0 leave no loss. "
            f"Raise one, or skip the phase with {name}.rounds=0."
        )
    no_classifier_yet = all(isinstance(each, PretrainSettings) for each in earlier)
    if isinstance(phase, FinetuneSettings) and phase.has_teacher and no_classifier_yet:
        return (
            f"{name}.rectify, {name}.beta and {name}.relabel_above need a teacher, and "
            f"{settings.method} trains none. Leave them off, or use method=fedltf."
        )
    if isinstance(phase, PluginSettings) and (taken := _FIELDS_OF_A_ROUND & set(phase.reports)):
        return f"{name}.reports cannot have {min(taken)}, which every round records. Rename it."
    if isinstance(phase, FedDualSettings):
        has_encoder = settings.model.name is not None or any(each.rounds for each in earlier)
        return _dual_conflict(name, phase, has_encoder)
    return None


def _dual_conflict(name: str, phase: FedDualSettings, has_encoder: bool) -> str | None:
    if phase.selector == "none" and phase.who != "global":
        return f"{name}.who={phase.who} has nothing to do with {name}.selector=none. Choose one."
    if phase.features == "own":
        return None
    if phase.selector != "knn" or phase.who == "personal":
        return (
            f"{name}.features=pretrained picks images by a frozen encoder's neighbours, so it "
            f"needs {name}.selector=knn, and {name}.who=global or mutual."
        )
    if not has_encoder:
        return (
            f"{name}.features=pretrained has no encoder. Use model=pretrained, or "
            "method=fedknn_pretrain with pretrain.rounds above 0."
        )
    return None


def missing_in_phase(block: str, name: str, settings: Settings) -> str | None:
    """Say what a phase's key needs in order to have any effect."""
    phase = settings.phases[block]
    if isinstance(phase, RidgeSettings):
        return (
            f"{block}.learn_noise=true" if name == "weigh_sites" and not phase.learn_noise else None
        )
    if phase.rounds == 0 and name != "rounds":
        return f"{block}.rounds above 0"
    if name == "schedule" and phase.rounds == 1:
        return f"{block}.rounds above 1"
    if name == "momentum" and phase.optimizer != "sgd":
        return f"{block}.optimizer=sgd"
    if isinstance(phase, FinetuneSettings) and name == "temperature" and phase.beta == 0:
        return f"{block}.beta above 0"
    if isinstance(phase, SymmetricSettings) and name == "log_zero" and phase.beta == 0:
        return f"{block}.beta above 0"
    if isinstance(phase, FedLsrSettings) and name == "entropy_weight" and phase.form != "code":
        return f"{block}.form=code"
    if isinstance(phase, FedDualSettings):
        return _missing_in_dual(block, name, phase)
    if isinstance(phase, PretrainSettings):
        return _missing_in_pretrain(block, name, phase, settings)
    return None


def _missing_in_dual(block: str, name: str, phase: FedDualSettings) -> str | None:
    if name in ("beta", "ramp") and phase.selector == "knn":
        return f"{block}.selector=cores"
    if name == "neighbours" and phase.selector != "knn":
        return f"{block}.selector=knn"
    if name == "pull" and phase.who != "mutual":
        return f"{block}.who=mutual"
    return None


def _missing_in_pretrain(
    block: str, name: str, phase: PretrainSettings, settings: Settings
) -> str | None:
    objective = settings.ssl.type
    if name in ("augment.hue", "augment.greyscale") and settings.data.type in _GREY_DATA:
        return "colour images, such as data=cifar10"
    if name in ("augment.hue", "augment.jitter_strength") and phase.augment.jitter == 0:
        return f"{block}.augment.jitter above 0"
    if name == "from" and settings.sites_bring_data:
        return "images that the server can check, which those of deployed sites are not"
    if name == "reset_target" and objective != "byol":
        return "ssl=byol"
    if name == "target_momentum" and objective in ("simclr", "simsiam"):
        return "an objective with a slow copy of the encoder, such as ssl=byol"
    if name in ("hidden_width", "projection_width") and objective.startswith("moco"):
        return "an objective other than MoCo, whose head has the keys ssl.*"
    return None
