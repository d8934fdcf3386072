"""Before a run starts, refuse too few sites for secure sums, and warn of too small an ε."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedltf_core.data.checks import check_dataset
from fedltf_core.data.dataset import NO_LABEL, Split
from fedltf_core.data.shares import Share, group_numbers
from fedltf_core.data.sources import load_dataset, must_download
from fedltf_core.privacy.releases import USUAL_FEATURES, noise_warnings, roughly, units_needed
from fedltf_core.settings.policy import FEWEST_PEERS
from fedltf_core.settings.privacy import needs_clear_sums, refuse_optional_sites
from fedltf_core.settings.schema import Settings
from server_app.transport.site_registry import Participant

_FEWEST_PUBLIC_CLASSES, _MOST_PUBLIC_IMAGES = 10, 60_000


def check_secure_sums(settings: Settings, sites: Sequence[Participant]) -> list[str]:
    """Refuse a run that has secure sums and too few sites for them. Return what to warn of."""
    if not settings.privacy.secure_aggregation:
        return []
    refuse_too_few_peers(settings, sites)
    if min(_contributors(settings, sites).values(), default=len(sites)) > 2:
        return []
    return [
        "A secure sum of two sites hides neither from the other, which can subtract its own part "
        "from the result. Three sites or more would prevent that."
    ]


def refuse_too_few_peers(
    settings: Settings, sites: Sequence[Participant], min_peers: int = FEWEST_PEERS
) -> None:
    """Refuse secure sums that a site may be left out of, or that too few sites would add to."""
    if not settings.privacy.secure_aggregation:
        return
    refuse_optional_sites(settings, len(sites))
    for name, count in {"the run": len(sites), **_contributors(settings, sites)}.items():
        if count < min_peers:
            cause = (
                f"A secure sum needs at least {min_peers} sites with images, and {name} has {count}"
            )
            raise needs_clear_sums(settings, cause, "Use more sites, lower their min-peers")


def _contributors(settings: Settings, sites: Sequence[Participant]) -> dict[str, int]:
    return {
        f"the phase {name}": sum(
            site.can_train(labelled_only=not phase.self_supervised) for site in sites
        )
        for name, phase in settings.phases.items()
        if phase.rounds or phase.self_supervised  # Stage 1 always calibrates.
    }


def epsilon_warnings(
    settings: Settings, train: Split, shares: Mapping[str, Share], *, classes: int, features: int
) -> list[str]:
    """Judge by the labelled images or groups that the sites train on."""
    if not settings.is_private:
        return []
    named = np.arange(len(train)) if train.groups is None else group_numbers(train)
    trained = (s.rows[(s.given_labels != NO_LABEL) & ~s.held_out] for s in shares.values())
    return noise_warnings(
        settings.privacy,
        count=sum(len(np.unique(named[rows])) for rows in trained),
        unit="image" if train.groups is None else "group",
        classes=classes,
        sites=len(shares),
        features=features,
    )


def epsilon_warnings_without_counts(settings: Settings, sites: int) -> list[str]:
    """Say what deployed sites need between them, since they do not tell what they have."""
    if not (settings.is_private and settings.sites_bring_data):
        return []
    classes = len(settings.data.classes or ())
    needed = units_needed(settings.privacy, classes=classes, sites=sites, features=USUAL_FEATURES)
    return [
        f"privacy.epsilon={settings.privacy.epsilon:g} is too small unless the sites have about "
        f"{roughly(needed)} labelled images in all, or as many groups if they name groups. They "
        "do not tell their numbers, so ask them before they say yes: spent epsilon is gone."
    ]


def epsilon_warnings_before_download(settings: Settings) -> list[str]:
    """Judge a dry run that lacks its backbone, and perhaps its public data set."""
    if not settings.is_private:
        return []
    if must_download(settings.data):
        return noise_warnings(
            settings.privacy,
            count=settings.data.train_images or _MOST_PUBLIC_IMAGES,
            unit="image",
            classes=_FEWEST_PUBLIC_CLASSES,
            sites=settings.partition.sites,
            features=USUAL_FEATURES,
        )
    dataset = load_dataset(settings.data)
    shares = check_dataset(dataset, settings).shares
    if not shares:  # The run itself will say what is wrong with the data.
        return []
    classes = len(dataset.classes)
    return epsilon_warnings(
        settings, dataset.train, shares, classes=classes, features=USUAL_FEATURES
    )
