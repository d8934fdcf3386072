"""What differential privacy and secure sums can serve, and what a run says it protected."""

from dataclasses import dataclass
from typing import Literal, Self

from fedltf_core.errors import SettingsError
from fedltf_core.settings.phases import UNWEIGHTED_AGGREGATORS, RidgeSettings
from fedltf_core.settings.policy import ALLOW_CLEAR_SUMS
from fedltf_core.settings.schema import Settings

Unit = Literal["image", "group"]
# What ε is a promise for, by its unit.
PROMISES: dict[Unit, str] = {
    "image": "The promise is for one image file, added or removed. It is not for a patient with "
    "several, unless the data names each patient as a group. A patient at two sites spends twice.",
    "group": "The promise is for one group at one site, such as a patient with all their images, "
    "added or removed. An image that names no group is one of its own. A patient at two sites "
    "spends twice.",
}
_READ_FILE_BY_FILE = ("folder", "sites", "table")
_NAMED_DATA_KEYS = {"classes": "cat,dog", "channels": "3", "image_size": "128"}
_SUBTRACTED = "and two secure sums that differ by a site give that site away"


@dataclass(frozen=True)
class PrivacyStatement:
    """What a run protected. All but `secure_aggregation` are None without differential privacy."""

    secure_aggregation: bool
    epsilon: float | None
    delta: float | None
    unit: Unit | None = None
    promise: str | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        privacy = settings.privacy
        if not settings.is_private:
            return cls(privacy.secure_aggregation, None, None)
        unit: Unit = "group" if settings.data.names_groups else "image"
        return cls(privacy.secure_aggregation, privacy.epsilon, privacy.delta, unit, PROMISES[unit])


UNPROTECTED = PrivacyStatement(secure_aggregation=False, epsilon=None, delta=None)


def with_private_values(settings: Settings) -> Settings:
    """Give a new private run the values that no image may decide."""
    if not settings.is_private:
        return settings
    values: dict[str, object] = {"data.file_by_file": settings.data.type in _READ_FILE_BY_FILE}
    values["federation.min_images"] = 1
    values |= {"data.look_alikes": False} if settings.data.look_alikes else {}
    values |= {f"{name}.weigh_sites": False for name in settings.phases_of(RidgeSettings)}
    return settings.with_values({k: v for k, v in values.items() if not settings.fixes(k)})


def private_run_conflict(settings: Settings) -> str | None:
    """Say what a private run cannot cover, and the setting that it can; None if it covers all."""
    if not settings.is_private:
        return None
    cause = _in_phases(settings) or _in_federation(settings) or _in_data(settings)
    return cause and f"privacy.epsilon cannot cover {cause}"


def unnamed_data_keys(settings: Settings) -> list[str]:
    """List the keys that would be read from the images, and that a private run must name."""
    if settings.data.type not in _READ_FILE_BY_FILE:
        return []
    return [f"data.{key}" for key in _NAMED_DATA_KEYS if getattr(settings.data, key) is None]


def _in_phases(settings: Settings) -> str | None:
    private = [name for name, phase in settings.phases.items() if phase.has_private_form]
    if len(private) != 1:
        return (
            f"method={settings.method}. It covers one closed-form probe on a frozen backbone: use "
            "method=fedltf_plus finetune.rounds=0, or privacy.secure_aggregation=true alone."
        )
    if others := [n for n, phase in settings.phases.items() if phase.rounds and n not in private]:
        return (
            f"the gradient steps of {' and '.join(others)}. Add "
            f"{' '.join(f'{name}.rounds=0' for name in others)}; model=pretrained has good "
            "features without them."
        )
    if settings.model.source:
        return "model.from, whose weights may have learnt from these images. Use model.name."
    for name, probe in settings.phases_of(RidgeSettings).items():
        if probe.weigh_sites:
            return f"{name}.weigh_sites=true, which needs a second fit. Drop it."
    return None


def _in_federation(settings: Settings) -> str | None:
    if settings.federation.fraction < 1:
        return "a sample of the sites. Use federation.fraction=1."
    if settings.federation.min_images > 1:
        return (
            "a minimum number of images, by which one image would release the others. The noise "
            "protects a few images as well as many, so use federation.min_images=1."
        )
    return None


def _in_data(settings: Settings) -> str | None:
    data = settings.data
    if unnamed := unnamed_data_keys(settings):
        examples = (f"{key}={_NAMED_DATA_KEYS[key.removeprefix('data.')]}" for key in unnamed)
        return (
            "classes or preprocessing that are read from the images. Name them, as in "
            f"{' '.join(examples)}."
        )
    if data.classes is not None and len(data.classes) < 2:
        return "a single class. Name two or more in data.classes."
    if data.type in _READ_FILE_BY_FILE and not data.file_by_file:
        return "data in which one file decides how others are read. Start a new run."
    if data.look_alikes:
        return "data.look_alikes=true, by which one image decides where another goes. Drop it."
    if settings.sites_bring_data and settings.noise.type != "none":
        return "synthetic noise at real sites, as one image changes the others'. Use noise=none."
    return None


def needs_clear_sums(settings: Settings, cause: str, remedy: str) -> SettingsError:
    """Return the refusal, with the lines that would allow clear sums."""
    sites = f" Each site must then {ALLOW_CLEAR_SUMS}." if settings.deployment else ""
    return SettingsError(
        f"{cause}. {remedy}, or set privacy.secure_aggregation=false, which shows the coordinator "
        f"each site's own part.{sites}"
    )


def refuse_what_needs_clear_sums(settings: Settings) -> None:
    if not settings.privacy.secure_aggregation:
        return
    if (fraction := settings.federation.fraction) < 1:
        cause = f"federation.fraction={fraction:g} samples the sites, {_SUBTRACTED}"
        raise needs_clear_sums(settings, cause, "Set federation.fraction=1")
    if settings.federation.half_precision:
        cause = "federation.half_precision cannot serve secure sums, which add up words of 32 bits"
        raise needs_clear_sums(settings, cause, "Drop it")
    for name, phase in settings.phases.items():
        cause = f"With secure sums the server sees no single reply, but the phase {name}"
        if phase.rounds and phase.reads_each_site:
            cause += f" reads each site's {phase.reads_each_site}"
            raise needs_clear_sums(settings, cause, "Choose another method")
        aggregator = settings.aggregator.in_phase(name).type
        if aggregator in UNWEIGHTED_AGGREGATORS and (phase.total_epochs or phase.self_supervised):
            cause += f" needs each site's own weights for aggregator={aggregator}"
            raise needs_clear_sums(settings, cause, "Choose aggregator=mean, momentum or adam")


def refuse_optional_sites(settings: Settings, sites: int) -> None:
    """Refuse secure sums that could go on without one of that many sites."""
    if (
        settings.privacy.secure_aggregation
        and (least := settings.federation.min_sites or sites) < sites
    ):
        cause = f"federation.min_sites={least} lets a round go on without a site, {_SUBTRACTED}"
        raise needs_clear_sums(settings, cause, "Drop it")
