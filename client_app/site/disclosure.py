"""What each kind of phase may ask of a site, and what a run would make the site send."""

from typing import NamedTuple

from fedltf_core.privacy.releases import RELEASES
from fedltf_core.settings.schema import Settings
from fedltf_core.wire.secure_sums import KEYS_TASK, UNMASK_TASK

# Those outside any phase.
QUERIES = (
    *("prepare", "holdout", "spot_check", "training_agreement", "alone", "close"),
    *("curves", "spread", "distances"),
    *("count_labels", KEYS_TASK, UNMASK_TASK),  # Of secure sums.
)
_NETWORK = "the network's weights, and the mean loss"


class Disclosure(NamedTuple):
    """`tasks` are those beside the one that has the name of the phase's type."""

    sends: str = _NETWORK
    tasks: tuple[str, ...] = ()


# By the phase's type. One that is not listed has the defaults.
_BY_PHASE = {
    "pretrain": Disclosure(
        "an encoder's weights and BatchNorm statistics, learnt without labels",
        ("byol", "fedema", "moco_v1", "moco_v2", "simclr", "simsiam", "calibrate"),
    ),
    "probe": Disclosure("the last layer's weights, and the features' mean", ("moments",)),
    "ridge": Disclosure(
        "sums of the images' features and of their products, counts of labels, and some 25 to 50 "
        "further sums, mostly gradients",
        ("ridge_moments", "ridge_gradient", "ridge_calibration", "ridge_noise", *RELEASES),
    ),
    "coteaching": Disclosure("the weights of two networks, and the mean loss"),
    "fedcorr_preprocess": Disclosure(
        f"{_NETWORK}, the predictions' intrinsic dimension, and the share of wrong labels",
        ("relabel_worst",),
    ),
    "fedcorr_finetune": Disclosure(f"{_NETWORK}, and the share relabelled", ("relabel_all",)),
    "fedcorr_train": Disclosure(f"{_NETWORK}, and the share relabelled", ("relabel_all",)),
    "fednoro_train": Disclosure(f"{_NETWORK}, and the mean loss of each class", ("class_losses",)),
    "feddual": Disclosure(f"{_NETWORK}, and the share of images kept"),
    "own": Disclosure(f"{_NETWORK}, and the numbers that the method's own file reports"),
}


def tasks_of(phase_type: str | None) -> tuple[str, ...]:
    """List the tasks that belong to a type of phase or, for None, to no phase."""
    if phase_type is None:
        return QUERIES
    return (phase_type, *_BY_PHASE.get(phase_type, Disclosure()).tasks)


def describe(settings: Settings, least: int) -> str:
    """Say what a run is and what it would send, for the person who approves it."""
    data = "this site's images" if settings.sites_bring_data else f"public {settings.data.type}"
    return "\n".join(
        [
            f"Method   {settings.method} on {settings.model.name or settings.model.type}",
            f"Data     {data}",
            f"Privacy  {_protection(settings)}",
            "It would send:",
            *(f"  - {line}" for line in _sent(settings, least)),
            "No image, file name or value for a single image is sent.",
        ]
    )


def _protection(settings: Settings) -> str:
    privacy, parts = settings.privacy, []
    if privacy.secure_aggregation:
        parts.append("secure sums, so the coordinator reads only the total over the sites")
        if privacy.epsilon is None:
            parts.append(
                "that total can still show someone who has an image whether it took part, and "
                "someone who has nearly all the images at which site. Only privacy.epsilon "
                "hides that"
            )
    if privacy.epsilon is not None:
        parts.append(f"noise for epsilon {privacy.epsilon:g} at delta {privacy.delta:g}")
    return "; ".join(parts) or (
        "none: what is sent can show whether an image is here, and what its label is"
    )


def _sent(settings: Settings, least: int) -> list[str]:
    if settings.is_private:
        return [
            "three sets of sums of the images' features, labels and votes, each with noise",
            "no other figure about the images, though the time that it takes hints at their number",
        ]
    secure = settings.privacy.secure_aggregation
    masked, phases = ", masked" * secure, settings.phases.values()
    rounds = [
        f"in {name}, for {phase.rounds} round{'s' * (phase.rounds != 1)}{masked}: "
        + _BY_PHASE.get(phase.type, Disclosure()).sends
        for name, phase in settings.phases.items()
        if phase.rounds
    ]
    if not settings.model.name and any(x.self_supervised and not x.rounds for x in phases):
        rounds.insert(0, f"at the start{masked}: the network's BatchNorm statistics")
    return [
        "at the start: the number of images, their usual size and depth, and the classes' names",
        f"at the start{masked}: the count of each class that has {least} or more images",
        *[f"at the start{masked}: how many images look alike"] * settings.data.look_alikes,
        *rounds,
        f"after a phase{masked}: how many labels of each class the model agrees with",
        f"at the end{masked}: counts of images by the model's score, and by label and prediction",
        *[f"at the end{masked}: four sums that say how the features are spread"]
        * settings.sums_features,
        *([] if secure else ["at the end: the estimated share of wrong labels"]),
    ]
