"""The lines of each round and the closing table, as plain text that any runtime's log can carry."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedltf_core.events import format_duration, format_table
from fedltf_core.names import format_names
from fedltf_core.settings.privacy import UNPROTECTED
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.model_file import MODEL_FILE
from fedltf_core.storage.page import interval_text
from server_app.records.sentences import (
    PRIVATE_SCORES,
    before_reviews_text,
    chance_text,
    findings_table,
    gain_text,
    leak_text,
    look_alikes_text,
    mean_auroc_text,
    new_site_text,
    noise_estimate_text,
    privacy_line,
    reviews_text,
    scored_on_text,
    site_effect_text,
    spot_check_text,
    target_text,
)
from server_app.records.summary import PhaseSummary, SiteSummary, Summary

_MOST_CLASSES_LISTED = 20


def noise_text(settings: Settings, sites: Sequence[SiteSummary]) -> str:
    """Name the added noise, and the share of wrong labels if the true ones are known."""
    kind = settings.noise.type
    added = "labels as given" if kind == "none" else f"{kind} label noise added"
    known = [(s.images, s.noise_rate) for s in sites if s.images and s.noise_rate is not None]
    if not known:
        return added
    wrong = sum(images * rate for images, rate in known) / sum(images for images, _ in known)
    return f"{added}, {wrong:.1%} of labels wrong"


def told_text(settings: Settings) -> list[str]:
    """Say of each phase that is told the noise rate that it is, since that is an advantage."""
    return [
        note
        for name, phase in settings.phases.items()
        for note in phase.oracle_notes(name, settings)
    ]


def round_line(title: str, metrics: Mapping[str, float], accuracy: float | None) -> str:
    parts = [title, *(f"{name} {value:.3f}" for name, value in metrics.items())]
    return "  ".join(parts if accuracy is None else [*parts, f"accuracy {accuracy:.2f}%"])


def closing_text(summary: Summary, folder: Path, *, deployed: bool) -> str:
    """Sum a completed run up: its phases, warnings and score, and where its files are."""
    phases = [each for each in summary.phases if each.rounds]
    if summary.test_accuracy is None:
        header = ["Phase", "Rounds", "Holdout agreement", "Time"]
        rows = [
            [p.name, p.rounds, _percent(p.holdout_agreement), format_duration(p.seconds)]
            for p in phases
        ]
    else:
        header = ["Phase", "Rounds", "Test accuracy", "Best round", "Time"]
        rows = [
            [p.name, p.rounds, _accuracy(p), _best(p), format_duration(p.seconds)] for p in phases
        ]
    lines = ["", format_table(header, rows)]
    if any(phase.neighbour_accuracy is not None for phase in phases):
        lines.append("* No classifier yet: a vote of each test image's nearest test images.")
    lines += _class_table(summary)
    if summary.warnings:
        lines.append(f"Warnings, shown above and kept in summary.json: {len(summary.warnings)}.")
    lines += summary.resumes[-5:]
    if summary.counted_share is not None and summary.counted_share < 1:
        lines.append(f"{summary.counted_share:.1%} of the images that were asked for counted.")
    if any(site.judged_noisy is not None for site in summary.sites):
        noisy = (
            format_names([site.name for site in summary.sites if site.judged_noisy]) or "no site"
        )
        lines.append(f"{summary.method} took {noisy} for noisy.")
    lines += ["", *_result(summary), f"Model    {folder / MODEL_FILE}"]
    if summary.privacy != UNPROTECTED:
        lines.append(f"Privacy  {privacy_line(summary.privacy)}")
    if (estimate := noise_estimate_text(summary.sites)) or summary.privacy != UNPROTECTED:
        suspects = f"{folder / 'sites' / '<site>' / 'suspects.html'} and .csv"
        where = "in each site's work folder" if deployed else suspects
        lines.append(f"Suspects {where}{f'; {estimate}' if estimate else ''}")
    if reviews := reviews_text(summary):
        lines.append(f"Reviews  {reviews}")
    if gain := gain_text(summary.sites):
        lines.append(f"Sites    {gain} Each has a report.html of its own, beside its suspects.")
    if (folder / "report.html").is_file():
        lines.append(f"Report   {folder / 'report.html'}")
    lines.append(f"Results  {folder / 'summary.json'}, beside metrics.jsonl and config.yaml")
    target = "SITE_DIR, at each site" if deployed else shlex.quote(str(folder))
    lines.append(f"To check the labels: fedltf review {target}")
    return "\n".join(lines)


def _result(summary: Summary) -> list[str]:
    after = f"after {format_duration(summary.seconds)}"
    if summary.headline is None and summary.spot_check:
        return [f"Finished {after}.", spot_check_text(summary)]
    if summary.headline is None and summary.privacy.epsilon is not None:
        return [f"Finished {after}.", f"{PRIVATE_SCORES} For a shared score, name a data.test."]
    if summary.headline is None:
        remedy = (
            "add images of more things" if summary.scored_by == "folds" else "raise data.holdout"
        )
        unscored = f"Finished {after}. No image was scored; name a data.test, or {remedy}."
        return [unscored, *filter(None, [look_alikes_text(summary)])]
    tested = summary.test_accuracy is not None
    lines = [
        f"{'Test accuracy' if tested else 'Holdout agreement'} {summary.headline:.2f}% "
        f"(balanced {_percent(summary.balanced_headline)}) {after}."
    ]
    if summary.interval:
        lines.append(
            f"On {scored_on_text(summary)}, the 95% interval is "
            f"{interval_text(summary.interval)} "
            f"(balanced {interval_text(summary.balanced_interval)})."
        )
    if not tested and summary.scored_by == "folds":
        lines.append("Each image was scored by the one of five fits that left it out.")
    if not tested:
        remedy = " For an accuracy, name a data.test, or add --spot-check 100 to `fedltf review`."
        remedy = "" if summary.whole_spot_check else remedy
        lines.append(f"That is agreement with labels that may be wrong.{remedy}")
    if summary.regression and summary.regression.handed_over:
        lines.append(f"The result is the model of {summary.regression.better_phase}.")
    texts = (
        target_text,
        before_reviews_text,
        site_effect_text,
        new_site_text,
        look_alikes_text,
        spot_check_text,
        leak_text,
        chance_text,
    )
    return list(
        filter(None, [mean_auroc_text(summary), *lines, *(text(summary) for text in texts)])
    )


def _class_table(summary: Summary) -> list[str]:
    classes = summary.per_class or []
    if classes and not summary.target.exclusive:
        return ["", format_table(*findings_table(summary))]
    rest = len(classes) - _MOST_CLASSES_LISTED
    if rest > 0:
        classes = sorted(classes, key=lambda each: (each.recall is None, each.recall))[:-rest]
    rows = [
        [
            each.name,
            f"{each.images:,}",
            "not scored" if each.recall is None else _percent(each.recall),
            interval_text(each.interval) or "-",
        ]
        for each in classes
    ]
    table = format_table(["Class", "Images", "Recall", "95% interval"], rows)
    more = [f"Those are the weakest; summary.json has {rest:,} more."] if rest > 0 else []
    return ["", table, *more] if rows else []


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}%"


def _accuracy(phase: PhaseSummary) -> str:
    if phase.test_accuracy is not None:
        return f"{phase.test_accuracy:.2f}%"
    return "-" if phase.neighbour_accuracy is None else f"*{phase.neighbour_accuracy:.2f}%"


def _best(phase: PhaseSummary) -> str:
    return f"{phase.best_test_accuracy:.2f}% ({phase.best_round})" if phase.best_round else "-"
