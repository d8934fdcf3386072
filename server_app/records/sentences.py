"""Sentences on a run's results and privacy, which the log and the report share."""

from collections.abc import Collection, Sequence
from statistics import fmean

import numpy as np

from fedltf_core.metrics import Interval, compare_accuracies
from fedltf_core.names import format_names
from fedltf_core.settings.privacy import PROMISES, UNPROTECTED, PrivacyStatement
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.page import decimals_for, interval_cell, interval_text, percent
from server_app.records.summary import SiteSummary, SpotCheckSummary, Summary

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


def score_text(summary: Summary, score: float | None) -> str:
    """Give a percentage with no more digits than the scored images bear out."""
    return percent(score, decimals_for(summary.scored_groups))


def range_text(summary: Summary, interval: Interval | None) -> str:
    return interval_text(interval, decimals_for(summary.scored_groups))


def target_text(summary: Summary) -> str:
    """Give the figures that grades and findings have, beyond those of classes."""
    if summary.kappa is not None:
        return (
            f"The quadratic kappa is {summary.kappa:.2f}, where 0 is chance and 1 is perfect. A "
            f"prediction is off by {summary.mean_error:.2f} grades on average."
        )
    if summary.target.exclusive:
        return ""
    return "An accuracy or an agreement counts every finding of every image, and most are absent."


def mean_auroc_text(summary: Summary) -> str:
    """Give the headline of a model of findings."""
    if summary.target.exclusive or summary.mean_auroc is None:
        return ""
    where = (
        "the test images"
        if summary.test_accuracy is not None
        else "labels that it has not seen. Wrong ones lower it"
    )
    return f"The model's mean AUROC over the findings is {summary.mean_auroc:.3f}, on {where}."


def findings_table(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Return a header, and a row for each finding."""

    def cell(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    header = ["Finding", "Images", "AUROC", "Average precision", "Threshold", "Recall"]
    return [*header, "Missed labels", "False labels"], [
        [
            each.name,
            f"{each.images:,}",
            *(cell(x, ".2f") for x in (each.auroc, each.average_precision)),
            cell(each.threshold, ".2g"),
            percent(each.recall, 0) or "-",
            *(
                interval_cell((100 * x[0], 100 * x[1])) if x else "-"
                for x in (each.missed_labels, each.false_labels)
            ),
        ]
        for each in summary.per_class or ()
    ]


def new_site_text(summary: Summary) -> str:
    """Give the range of the sites' scores from models that never saw them."""
    if not (sites := [site for site in summary.sites if site.as_new_site is not None]):
        return ""
    worst, *_, best = sorted(sites, key=lambda site: site.as_new_site or 0)
    return (
        "A new site may score lower. When each site was left out of the last layer's training, the "
        f"agreement with its labels ran from {percent(worst.as_new_site, 0)} at {worst.name} to "
        f"{percent(best.as_new_site, 0)} at {best.name}."
    )


def noise_estimate_text(sites: Sequence[SiteSummary]) -> str:
    """Give the share of labels that look wrong: a range, and a figure only if the sites had one."""
    ranged = [site for site in sites if site.estimated_noise_range]
    still = "still " if any(site.reviewed for site in sites) else ""
    rated = [site for site in sites if site.estimated_noise_rate is not None]
    rates = [site.estimated_noise_rate or 0 for site in rated]
    about = f"about {fmean(rates, [site.images or 0 for site in rated]):.0%}" if rated else ""
    if not ranged:
        return f"{about} of the labels {still}look wrong" if about else ""
    low, high = np.average(
        [site.estimated_noise_range or () for site in ranged],
        0,
        [site.images or 0 for site in ranged],
    )
    if len(rated) < len(ranged):
        return f"between {low:.0%} and {high:.0%} of the labels may {still}be wrong"
    return f"{about} of the labels {still}look wrong ({low:.0%} to {high:.0%})"


def look_alikes_text(summary: Summary) -> str:
    """Say how many images the sites took for views of one thing."""
    if not (found := summary.look_alikes):
        return ""
    if not found.images:
        return "No site's images look so alike that they had to be kept together."
    return (
        f"{found.images:,} images look like others at their site, and were kept together in "
        f"{found.groups:,} groups, so that none is judged by a model that learnt from its like."
    )


def site_effect_text(summary: Summary) -> str:
    """Say so if a model could score well by telling the sites apart."""
    if summary.site_effect == "unknown":
        return (
            "The site alone largely tells the label, and this run cannot tell whether the model "
            "knows the classes or only the sites. For that, several sites must hold the same "
            "classes, and probe.weigh_sites must be on."
        )
    if summary.site_effect != "shortcut":
        return ""
    found = (
        "The site alone largely tells the label, and a model that ignores this takes the site for "
        "a shortcut. So each site's mix of classes was taken out in training."
    )
    if summary.test_accuracy is not None or summary.scored_by == "holdout":
        return (
            f"{found} With each class at each site counting alike, it agrees with "
            f"{summary.cell_agreement:.0f}% of the labels."
        )
    return f"{found} For the same reason, each class at each site counts alike in the score."


def before_reviews_text(summary: Summary) -> str:
    if summary.agreement_before_reviews is None or summary.test_accuracy is not None:
        return ""
    return (
        "An accepted suggestion agrees with the model by construction. With the labels as they "
        "were before any review, the agreement is "
        f"{score_text(summary, summary.agreement_before_reviews)}."
    )


def scored_on_text(summary: Summary) -> str:
    """Count the images behind the headline, and their groups if those are what counts."""
    images, groups = summary.scored_images, round(summary.scored_groups or 0)
    worth = f", which are worth {groups:,} independent ones" if 0 < groups < 0.95 * images else ""
    return f"{images:,} {'images' if summary.target.exclusive else 'labels'}{worth}"


def reviews_text(summary: Summary) -> str:
    reviewed = summary.reviewed or sum(site.reviewed or 0 for site in summary.sites)
    return f"Reviewed labels that this run took as right: {reviewed:,}." if reviewed else ""


def spot_check_text(summary: Summary) -> str:
    names = [site.name for site in summary.sites]
    return " ".join(spot_check_sentences(summary.spot_check, names)) if summary.spot_check else ""


def spot_check_sentences(check: SpotCheckSummary, sites: Collection[str]) -> list[str]:
    """Give the true accuracy and the share of wrong labels, and say which sites they speak for."""
    digits = decimals_for(check.images)
    sentences = [
        f"In the spot check of {check.images:,} held-out images, the accuracy is "
        f"{percent(check.accuracy, digits)} (95% interval {interval_text(check.interval, digits)})."
    ]
    if check.noise_rate is not None and check.noise_interval:
        low, high = check.noise_interval
        sentences.append(
            f"Before any review, {check.noise_rate:.0%} of their labels were wrong "
            f"({low:.0%} to {high:.0%})."
        )
    if len(check.sites) > 1:
        sentences.append("Each site counts by its size, and not by its number of answers.")
    if len(check.sites) < len(sites):
        sentences.append(f"That speaks only for {format_names(check.sites)}.")
    return sentences


def gain_text(sites: Sequence[SiteSummary]) -> str:
    """Say at how many sites the shared model clearly beats the site's own fit, or loses to it."""
    signs = [
        compare_accuracies(site.federated, site.alone, site.compared_groups or site.compared_images)
        for site in sites
        if site.federated is not None and site.alone is not None
    ]
    if not any(signs):
        gains = [(x.federated or 0) - x.alone for x in sites if x.alone is not None and x.federated]
        return (
            f"Joining changed the sites' scores by {min(gains):+.0f} to {max(gains):+.0f} points "
            "from training alone, and each of those could be chance."
            if gains
            else ""
        )
    findings = [
        f"clearly {word} than training alone at {signs.count(sign)} of {len(signs)} sites"
        for sign, word in ((1, "better"), (-1, "worse"))
        if sign in signs
    ]
    rest = " Elsewhere the difference could be chance." if 0 in signs else ""
    return f"The shared model is {', and '.join(findings)}.{rest}"


def leak_text(summary: Summary) -> str:
    """Give the score without the test images that have a near-duplicate in training."""
    if not (leaks := summary.leaks):
        return ""
    found = f"{leaks.images:,} of the test images have a near-duplicate among the training images."
    if leaks.test_accuracy_without is None:
        return f"{found} That is all of them, so the score says nothing of new images."
    return (
        f"{found} Without them the accuracy is {score_text(summary, leaks.test_accuracy_without)} "
        f"(95% interval {range_text(summary, leaks.interval_without)}); problems.csv lists them. "
        "The other figures include them."
    )


def chance_text(summary: Summary) -> str:
    """Say so if the scores cannot show that the model beats guessing."""
    scored = sum(each.recall is not None for each in summary.per_class or ())
    if (
        scored < 2
        or not summary.balanced_interval
        or summary.balanced_interval[0] > 100 / min(scored, summary.target.width)
    ):
        return ""
    return "These scores do not show that the model is better than guessing."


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
