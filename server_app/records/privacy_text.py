"""Sentences on what a run protects, which the plan, the closing lines and the report share."""

from fedltf_core.settings.privacy_statement import PROMISES, UNPROTECTED, PrivacyStatement
from fedltf_core.settings.schema import Settings

PRIVATE_SCORES = "Each site keeps its held-out score to itself, in its own report.html."

_IN_THE_CLEAR = (
    "Each site's sums or weights reach the coordinator in the clear, and can give its images and "
    "labels away. privacy.secure_aggregation=true or privacy.epsilon would protect them."
)
_ONLY_THE_SUM = (
    "The coordinator sees each site's size, and otherwise only sums over the sites. Those and the "
    "model can still show that an image was used, and a class that one site has is that site's."
)
_COVERS = (
    "It covers what the sites send, and so the model, but not their timing. Each run spends again."
)
_SHARED_NOISE = "The sites share the noise, so it holds if none helps the coordinator."
_SIMULATED = (
    "In a simulation, the run's folder is not private, nor is the way that images and wrong labels "
    "are dealt to the sites."
)


def privacy_line(privacy: PrivacyStatement) -> str:
    """Name the protections in a few words."""
    parts = ["secure aggregation"] if privacy.secure_aggregation else []
    if privacy.epsilon is not None:
        parts.append(
            f"differential privacy, epsilon {privacy.epsilon:g} and delta {privacy.delta:g}"
        )
    return "; ".join(parts) or "none"


def privacy_text(privacy: PrivacyStatement, *, deployed: bool) -> str:
    """Say what that means. A simulation that protects nothing needs no words."""
    if privacy.epsilon is not None:
        shared = [_SHARED_NOISE] if privacy.secure_aggregation else []
        return " ".join(
            [
                PROMISES[privacy.unit or "image"],
                _COVERS,
                *shared,
                *([] if deployed else [_SIMULATED]),
            ]
        )
    if privacy.secure_aggregation:
        return _ONLY_THE_SUM
    return _IN_THE_CLEAR if deployed else ""


def what_left_the_sites(settings: Settings) -> list[str]:
    """Say in plain words, for a report, what the coordinator has received."""
    privacy, is_deployed = PrivacyStatement.of(settings), settings.runtime == "deploy"
    simulated = (
        "This was a simulation on one machine, which had all the images, so nothing was sent "
        "anywhere. What follows is how the same run would go with real sites."
    )
    parts = ["sums of the images' features"] * bool(settings.sums_features or settings.is_private)
    if any(phase.rounds and phase.type != "ridge" for phase in settings.phases.values()):
        parts.append("weights that were trained on its images")
    counts = [] if settings.is_private else ["counts of its labels and of the model's scores"]
    listed = ", and ".join(parts + counts)
    sent = f"The image files and their names stay at the sites. Each sends {listed}."
    protection = privacy_text(privacy, deployed=is_deployed) or _IN_THE_CLEAR
    named = (
        "No protection is on. "
        if privacy == UNPROTECTED
        else f"The run uses {privacy_line(privacy)}. "
    )
    return [*[simulated] * (not is_deployed), f"{sent} {named}{protection}"]
