"""What a run protected, as summary.json and the model file state it."""

from dataclasses import dataclass
from typing import Literal, Self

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


@dataclass(frozen=True)
class PrivacyStatement:
    """All but `secure_aggregation` are None without differential privacy."""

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
