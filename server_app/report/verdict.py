"""The top of a run's report, for someone who is no researcher."""

from functools import partial
from pathlib import Path

from fedltf_core.metrics import FEWEST_TO_JUDGE
from fedltf_core.names import format_names
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.page import PageTable, Section, decimals_for, percent
from server_app.records.sentences import (
    PRIVATE_SCORES,
    before_reviews_text,
    chance_text,
    gain_text,
    leak_text,
    look_alikes_text,
    mean_auroc_text,
    new_site_text,
    noise_estimate_text,
    range_text,
    reviews_text,
    score_text,
    scored_on_text,
    site_effect_text,
    spot_check_text,
    target_text,
)
from server_app.records.summary import Summary

_WIDE_INTERVAL = 15  # Percentage points.
# From the model cards of the backbones that `fedltf train` chooses among.
_LICENCES = dict.fromkeys(
    ("facebook/dinov2-small", "timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k"), "Apache 2.0"
)


def heading(summary: Summary) -> str:
    """Say in one sentence how good the model is, or how the run ended."""
    if summary.status != "completed":
        state = {"running": "has not finished", "interrupted": "was interrupted"}
        return f"This run of {summary.method} {state.get(summary.status, 'failed')}."
    if text := mean_auroc_text(summary):
        return text
    score = partial(score_text, summary)
    if summary.leaks and (without := summary.leaks.test_accuracy_without) is not None:
        return (
            f"The model gets {score(without)} of the new test images right, and "
            f"{score(summary.test_accuracy)} if copies of training images count too."
        )
    if summary.test_accuracy is not None:
        return f"The model gets {score(summary.test_accuracy)} of the test images right."
    if check := summary.whole_spot_check:
        right = percent(check.accuracy, decimals_for(check.images))
        return f"The model gets {right} of images right, by a spot check of {check.images:,}."
    if summary.holdout_agreement is not None:
        return (
            f"The model agrees with {score(summary.holdout_agreement)} of labels that it has not "
            "seen, which may themselves be wrong."
        )
    return f"{summary.method} finished, with no test set to score it on."


def verdict(summary: Summary, command: str) -> list[Section]:
    """Return the first screen, which ends with the `command` to review, and what backs it up."""
    if summary.status != "completed":
        return []
    estimate = noise_estimate_text(summary.sites)
    estimate = f"{estimate[0].upper()}{estimate[1:]}." if estimate else ""
    measured = [[leak_text(summary), _evidence(summary)], [spot_check_text(summary)]]
    main, other = measured[::-1] if summary.whole_spot_check else measured
    first = [
        [
            *main,
            target_text(summary),
            chance_text(summary),
            _regression(summary),
            site_effect_text(summary),
        ],
        [_classes(summary), _weakest_site(summary), gain_text(summary.sites)],
        ["What to do next:", *_next_steps(summary)],
    ]
    more = [
        [*other, _balanced(summary), look_alikes_text(summary)],
        [estimate, reviews_text(summary), before_reviews_text(summary)],
        [new_site_text(summary)],
    ]
    return [
        Section("", _paragraphs(first), command=command),
        Section("Behind the score", _paragraphs(more)),
    ]


def _paragraphs(sentences: list[list[str]]) -> list[str]:
    return [text for each in sentences if (text := " ".join(filter(None, each)))]


def _evidence(summary: Summary) -> str:
    if summary.headline is None:
        if summary.privacy.epsilon is not None:
            return PRIVATE_SCORES
        unknown = "No image was kept aside, so nobody knows yet how good the model is."
        return "" if summary.spot_check else unknown
    sentences = []
    if summary.whole_spot_check or mean_auroc_text(summary):  # The heading has another figure.
        agreement = score_text(summary, summary.headline)
        which = "held-out" if summary.test_accuracy is None else "test set's"
        sentences.append(f"The model agrees with {agreement} of the {which} labels.")
    if summary.interval and not summary.leaks:
        by_folds = summary.test_accuracy is None and summary.scored_by == "folds"
        how = (
            "Each was left out of one of five fits"
            if by_folds
            else "They were kept out of training"
        )
        sentences.append(
            f"That was measured on {scored_on_text(summary)}. {how}. On more images like them, "
            f"expect {range_text(summary, summary.interval)} (the 95% interval)."
        )
    return " ".join(sentences)


def _balanced(summary: Summary) -> str:
    if summary.balanced_headline is None or _unscored(summary):
        return ""
    interval = f" ({range_text(summary, summary.balanced_interval)})" if summary.interval else ""
    score = score_text(summary, summary.balanced_headline)
    return f"With every class counting alike, the score is {score}{interval}."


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
    if not (judged := [each for each in scored if each.images >= FEWEST_TO_JUDGE]):
        return f"The classes have too few scored images to name the weakest.{rest}"
    lowest = min(judged, key=lambda each: each.recall or 0)
    return (
        f"The weakest class is {lowest.name}: the model finds {lowest.recall:.0f}% of its "
        f"{lowest.images:,} images.{rest}"
    )


def _weakest_site(summary: Summary) -> str:
    tested = any(site.test_accuracy is not None for site in summary.sites)
    scores = [(x.test_accuracy if tested else x.holdout_agreement, x.name) for x in summary.sites]
    if len(known := [(score, name) for score, name in scores if score is not None]) < 2:
        return ""
    score, name = min(known)
    return (
        f"The lowest {'accuracy' if tested else 'agreement'} at a site is {score:.0f}%, at {name}."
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
    steps.append("Check the suspect labels with the command below, and train again.")
    if check := summary.whole_spot_check:
        if check.interval[1] - check.interval[0] > _WIDE_INTERVAL:
            steps.append("Spot-check more images, since these are too few for a firm figure.")
    elif summary.test_accuracy is None:
        spot_check = "add `--spot-check 100` to that command, or " * (summary.headline is not None)
        steps.append(
            f"To learn how often it is right, {spot_check}name a folder of checked images as "
            "data.test."
        )
    elif summary.interval and summary.interval[1] - summary.interval[0] > _WIDE_INTERVAL:
        steps.append("Add test images, since these are too few for a firm figure.")
    return steps


def card_section(name: str, settings: Settings, summary: Summary) -> Section:
    known = all(site.images is not None for site in summary.sites)
    images = f"{sum(site.trainable for site in summary.sites):,}" if known else "Uncounted"
    sites = f"{len(summary.sites)} site{'s' * (len(summary.sites) != 1)}"
    source = "" if settings.data.is_user_data else f", from the public set {settings.data.type}"
    rows = [
        ["Name", name],
        ["Date", summary.date or ""],
        ["Trained on", f"{images} images at {sites}{source}"],
        ["Classes", format_names(summary.classes)],
        ["Method", f"{summary.method}, in FedLTF {summary.fedltf_version}"],
        ["Backbone", _backbone(settings)],
    ]
    return Section("The model", tables=[PageTable([], [x for x in rows if x[1]], text_columns=2)])


def limits_section(summary: Summary) -> Section:
    if summary.status != "completed":
        return Section("Limits")
    unfamiliar = (
        "`fedltf predict` gives no label to an image that it finds unlike the training images. "
        "It misses some, and smaller differences, such as another camera, pass unnoticed."
        if summary.knows_unfamiliar
        else "The model gives any image one of its classes, even one that shows something else."
    )
    probabilities = {
        True: "Its probabilities assume that all classes are equally common, so they overstate a "
        "rare class.",
        False: "Its probabilities assume that the classes are as common as in the training data.",
        None: "",
    }
    scores = "The scores hold for images like these. Those from another source may score far lower."
    texts = [scores, unfamiliar, probabilities[summary.even_classes]]
    return Section("Limits", list(filter(None, texts)))


def _backbone(settings: Settings) -> str:
    if settings.model.source:
        return "That of an earlier model, whose licence applies"
    if not (name := settings.model.name):
        return f"{settings.model.type}, with no outside weights"
    shown = Path(name).name if Path(name).is_absolute() else name
    licence = f"Its licence is {_LICENCES[name]}" if name in _LICENCES else "Look up its licence"
    return f"{shown}, pretrained on outside images. {licence}"
