"""A run's report, from the files in its folder alone."""

import math
import shlex

import numpy as np

from fedltf_core.events import format_duration
from fedltf_core.metrics import ClassCounts
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.page import Chart, Section, Table, interval_cell, percent, write_page
from server_app.records.diagnostics import Diagnostics
from server_app.records.narration import noise_text, told_text
from server_app.records.privacy_text import privacy_line, privacy_text
from server_app.records.run_folder import RunFolder
from server_app.records.summary import SiteSummary, Summary
from server_app.report import curves, maps
from server_app.report.coverage import coverage_section
from server_app.report.verdict import heading, verdict

_LOCATION_OVERRIDES = ("output_dir=", "pretrain.from=")


def write_report(folder: RunFolder) -> None:
    settings, summary, lines = folder.read_settings(), folder.summary(), folder.read_metrics()
    diagnostics, classes = Diagnostics.of(folder), summary.classes
    rounds = [curves.accuracy_by_round, curves.loss_by_round, curves.clean_against_corrupted]
    sections = [
        Section("", verdict(summary)),
        _classes(diagnostics, summary),
        coverage_section(
            diagnostics,
            tested=summary.test_accuracy is not None,
            worth=min(1, (summary.scored_groups or math.inf) / max(1, summary.scored_images)),
        ),
        Section("The run", _setting(settings, summary), tables=[_phases(summary)] if lines else []),
        _privacy(settings, summary),
        Section("Rounds", charts=_drawn(*(draw(lines) for draw in rounds if len(lines) > 1))),
        Section(
            "Sites",
            charts=maps.site_maps(diagnostics, classes),
            tables=[_sites(summary), *_gains(summary)],
        ),
        Section("Features", charts=[maps.tsne(each, classes) for each in diagnostics.embeddings]),
        _cost(summary),
        _repeat(settings),
    ]
    write_page(folder.path, f"FedLTF report: {summary.method}", heading(summary), sections)


def _drawn(*charts: Chart | None) -> list[Chart]:
    return [each for each in charts if each]


def _setting(settings: Settings, summary: Summary) -> list[str]:
    known = all(site.images is not None for site in summary.sites)
    images = f"{sum(site.trainable for site in summary.sites):,}" if known else "uncounted"
    network = "a pretrained backbone" if settings.model.name else settings.model.type
    if settings.model.source:
        network = "a saved model"
    sentences = [
        f"{summary.method} trained {network} on {images} images of "
        f"{len(summary.classes)} classes (data={settings.data.type}) at {len(summary.sites)} "
        f"sites; {noise_text(settings, summary.sites)}.",
        f"Preset {settings.preset}, seed {settings.seed}, {format_duration(summary.seconds)} on "
        f"{summary.hardware}.",
        *told_text(settings),
    ]
    # Their text may name files, which a report must not.
    counts = {"warnings": len(summary.warnings), "resumes": len(summary.resumes)}
    noted = [f"{kind}: {count}" for kind, count in counts.items() if count]
    noted += ["the error"] * bool(summary.error)
    return [" ".join(sentences), *[f"See summary.json for {'; '.join(noted)}."] * bool(noted)]


def _privacy(settings: Settings, summary: Summary) -> Section:
    meaning = privacy_text(summary.privacy, deployed=settings.runtime == "deploy")
    return Section("Privacy", [f"Protection: {privacy_line(summary.privacy)}. {meaning}".strip()])


def _phases(summary: Summary) -> Table:
    header = ["Phase", "Rounds", "Last round", "Best round", "Holdout agreement"]
    rows = [
        [
            phase.name,
            str(phase.rounds),
            percent(phase.test_accuracy),
            f"{percent(phase.best_test_accuracy)} ({phase.best_round})" if phase.best_round else "",
            percent(phase.holdout_agreement),
        ]
        for phase in summary.phases
        if phase.rounds
    ]
    return Table(header, rows).without_blank_columns()


def _classes(diagnostics: Diagnostics, summary: Summary) -> Section:
    if diagnostics.confusion:
        matrix = np.array(diagnostics.confusion)
        counts, texts = [matrix.sum(axis=1), matrix.sum(axis=0), matrix.diagonal()], []
        header = ["Class", "Images", "Recall", "95% interval", "Precision"]
        if abs((now := 100 * matrix.trace() / matrix.sum()) - (summary.test_accuracy or 0)) > 0.1:
            texts = [f"These were measured later, and give {now:.2f}%. The data may have changed."]
    elif diagnostics.holdout:
        counts = list(np.array(diagnostics.holdout))
        header = ["Class", "Held out", "Recall", "95% interval", "Precision"]
        texts = ["Confusion and pictures of the features need a test set; name a data.test."]
    else:
        return Section("Classes")

    rows = [
        [
            scored.name,
            f"{each['images']:,}",
            "not scored" if scored.recall is None else percent(scored.recall, 1),
            interval_cell(scored.interval) if scored.interval else "",
            percent(each["precision"], 1),
        ]
        for each, scored in zip(
            ClassCounts(np.array(counts)).per_class(), summary.per_class or (), strict=False
        )
    ]
    confusion = _drawn(maps.confusion(diagnostics, summary.classes))
    return Section("Classes", texts, confusion, [Table(header, rows)])


def _sites(summary: Summary) -> Table:
    def rate(value: float | None) -> str:
        return percent(None if value is None else 100 * value, 1)

    def estimate(site: SiteSummary) -> str:
        ends = site.estimated_noise_range
        return (
            interval_cell((100 * ends[0], 100 * ends[1]))
            if ends
            else rate(site.estimated_noise_rate)
        )

    header = ["Site", "Images", "Reviewed", "Wrong labels", "Estimated wrong", "Taken for"]
    rows = [
        [
            site.name,
            "" if site.images is None else f"{site.images:,}",
            f"{site.reviewed:,}" if site.reviewed else "",
            rate(site.noise_rate),
            estimate(site),
            {True: "noisy", False: "clean", None: ""}[site.judged_noisy],
            percent(site.holdout_agreement, 1),
            str(site.rounds_missed or ""),
        ]
        for site in summary.sites
    ]
    return Table([*header, "Holdout agreement", "Rounds missed"], rows).without_blank_columns()


def _gains(summary: Summary) -> list[Table]:
    rows = [
        [site.name, f"{site.compared_images:,}", percent(site.alone, 1), percent(site.federated, 1)]
        for site in summary.sites
        if site.alone is not None
    ]
    header = ["Site", "Images scored", "Alone", "Shared model"]
    return [Table(header, rows, "What joining gave each site")] if rows else []


def _cost(summary: Summary) -> Section:
    if not summary.phases:
        return Section("Cost")
    rows = [
        [
            p.name,
            format_duration(p.seconds),
            f"{p.bytes_down / 1e6:,.1f} MB",
            f"{p.bytes_up / 1e6:,.1f} MB",
        ]
        for p in summary.phases
    ]
    texts = [
        f"{phase.name} was taken from another run. Its cost is that run's."
        for phase in summary.phases
        if phase.reused_from
    ]
    table = Table(["Phase", "Time", "Sent to sites", "Received"], rows)
    return Section("Cost", texts, _drawn(curves.time_by_phase(summary)), [table])


def _repeat(settings: Settings) -> Section:
    text = "config.yaml has every setting."
    if settings.overrides is None:
        return Section("Repeat it", [f"This run did not record its command. {text}"])
    start = ["deploy", "run", "DEPLOYMENT"] if settings.runtime == "deploy" else ["run"]
    overrides = [each for each in settings.overrides if not each.startswith(_LOCATION_OVERRIDES)]
    return Section("Repeat it", [text], command=shlex.join(["fedltf", *start, *overrides]))
