"""The top of a run's report, for someone who is no researcher."""

from fedltf_core.names import format_names
from fedltf_core.storage.page import interval_text
from server_app.records.findings import (
    before_reviews_text,
    chance_text,
    gain_text,
    leak_text,
    look_alikes_text,
    noise_estimate_text,
    reviews_text,
    scored_on_text,
    site_effect_text,
    spot_check_text,
)
from server_app.records.privacy_text import PRIVATE_SCORES
from server_app.records.summary import Summary

_WIDE_INTERVAL = 15  # Percentage points.


def heading(summary: Summary) -> str:
    """Say in one sentence how good the model is, or how the run ended."""
    if summary.status != "completed":
        state = {"running": "has not finished", "interrupted": "was interrupted"}
        return f"This run of {summary.method} {state.get(summary.status, 'failed')}."
    if summary.leaks and (without := summary.leaks.test_accuracy_without) is not None:
        return (
            f"The model gets {without:.2f}% of the new test images right, and "
            f"{summary.test_accuracy:.2f}% if copies of training images count too."
        )
    if summary.test_accuracy is not None:
        return f"The model gets {summary.test_accuracy:.2f}% of the test images right."
    if check := summary.spot_check:
        return (
            f"The model gets {check.accuracy:.2f}% of {check.images:,} spot-checked images right."
        )
    if summary.holdout_agreement is not None:
        return (
            f"The model agrees with {summary.holdout_agreement:.2f}% of the held-out labels, "
            "which may themselves be wrong."
        )
    return f"{summary.method} finished, with no test set to score it on."


def verdict(summary: Summary) -> list[str]:
    """Return paragraphs on the evidence, the weak classes, the labels, and what to do next."""
    if summary.status != "completed":
        return []
    estimate = noise_estimate_text(summary.sites)
    # The first paragraph backs up the heading.
    evidence = [
        [leak_text(summary), *_evidence(summary), chance_text(summary), _regression(summary)]
    ]
    evidence.insert(int(summary.test_accuracy is not None), [spot_check_text(summary)])
    paragraphs = [
        *evidence,
        [site_effect_text(summary), look_alikes_text(summary)],
        [_classes(summary)],
        [
            reviews_text(summary),
            before_reviews_text(summary),
            f"{estimate[0].upper()}{estimate[1:]}." if estimate else "",
            gain_text(summary.sites),
        ],
        ["What to do next:", *_next_steps(summary)],
    ]
    return [text for sentences in paragraphs if (text := " ".join(filter(None, sentences)))]


def _evidence(summary: Summary) -> list[str]:
    if summary.headline is None:
        unknown = "No image was kept aside, so nobody knows yet how good the model is."
        if summary.privacy.epsilon is not None:
            return [PRIVATE_SCORES]
        return [] if summary.spot_check else [unknown]
    sentences = []
    if summary.spot_check and summary.test_accuracy is None:
        sentences.append(f"The model agrees with {summary.headline:.2f}% of the held-out labels.")
    if summary.interval and not summary.leaks:
        by_folds = summary.test_accuracy is None and summary.scored_by == "folds"
        how = (
            "Each was left out of one of five fits"
            if by_folds
            else "They were kept out of training"
        )
        sentences.append(
            f"That was measured on {scored_on_text(summary)}. {how}. On more images like them, "
            f"expect {interval_text(summary.interval)} (the 95% interval)."
        )
    if summary.balanced_headline is not None and not _unscored(summary):
        interval = f" ({interval_text(summary.balanced_interval)})" if summary.interval else ""
        sentences.append(
            f"With every class counting alike, it is {summary.balanced_headline:.2f}%{interval}."
        )
    if summary.test_accuracy is None:
        sentences.append(
            "A wrong label counts against the model, so it is usually right more often."
        )
    return sentences


def _regression(summary: Summary) -> str:
    if not (regression := summary.regression):
        return ""
    harm = f"The last part of training, {regression.phase}, made the model worse"
    if regression.handed_over:
        return f"{harm}, so this is the model from before it."
    return f"{harm}, and this is the model that it left."


def _unscored(summary: Summary) -> str:
    return format_names([each.name for each in summary.per_class or () if each.recall is None])


def _classes(summary: Summary) -> str:
    scored = [each for each in summary.per_class or () if each.recall is not None]
    unscored = _unscored(summary)
    by_folds = summary.test_accuracy is None and summary.scored_by == "folds"
    why = "a class that lies in one fold is not scored" if by_folds else "no image was scored"
    rest = f" Nothing is known of {unscored}: {why}." if unscored else ""
    if len(scored) < 2:
        return rest.strip()
    if weak := [f"{c.name} ({c.recall:.0f}%)" for c in scored if c.name in summary.weak_classes]:
        names = format_names(weak)
        return f"The model finds far fewer of the images of {names} than of the others.{rest}"
    lowest = min(scored, key=lambda each: each.recall or 0)
    return (
        f"The weakest class is {lowest.name}: the model finds {lowest.recall:.0f}% of its "
        f"{lowest.images:,} images ({interval_text(lowest.interval, 0)}).{rest}"
    )


def _next_steps(summary: Summary) -> list[str]:
    steps = []
    if (regression := summary.regression) and not regression.handed_over:
        better = f"checkpoints/{regression.better_phase}.safetensors"
        return [f"Use {better} instead, or train again with a lower {regression.phase}.lr."]
    if summary.leaks:
        steps.append("Take the near-duplicates out of the test set.")
    if summary.test_accuracy is not None and _unscored(summary):
        steps.append(f"Add test images of {_unscored(summary)}.")
    if summary.weak_classes:
        steps.append(
            f"Check the labels of {format_names(summary.weak_classes)}, and add images of them."
        )
    steps.append(
        "Correct the suspect labels with `fedltf review`, on this run's folder or on each deployed "
        "site's, and train again."
    )
    if summary.test_accuracy is None and (check := summary.spot_check):
        if check.interval[1] - check.interval[0] > _WIDE_INTERVAL:
            steps.append("Spot-check more images, since these are too few for a firm figure.")
    elif summary.test_accuracy is None:
        spot_check = "add --spot-check 100 to that command, or " * (summary.headline is not None)
        steps.append(
            f"To learn how often it is right, {spot_check}name a folder of checked images as "
            "data.test."
        )
    elif summary.interval and summary.interval[1] - summary.interval[0] > _WIDE_INTERVAL:
        steps.append("Add test images, since these are too few for a firm figure.")
    return steps
