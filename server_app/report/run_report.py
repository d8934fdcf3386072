"""A run's report, from the files in its folder alone."""

import math
import shlex
from functools import partial
from urllib.parse import unquote

import numpy as np

from fedltf_core.data.sources import load_dataset, must_download
from fedltf_core.errors import DataError, FedLTFError
from fedltf_core.events import Event, emit, format_duration
from fedltf_core.hardware import choose_hardware
from fedltf_core.metrics import ClassCounts
from fedltf_core.names import without_files
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.migrations import migrated_warning
from fedltf_core.storage.model_file import MODEL_FILE, read_calibration
from fedltf_core.storage.page import (
    RECALL,
    REPORT_FILE,
    Chart,
    PageTable,
    Section,
    decimals_for,
    interval_cell,
    percent,
    write_page,
)
from fedltf_core.thresholds import Curves
from server_app.records.narration import noise_text, told_text
from server_app.records.run_folder import Diagnostics, RunFolder
from server_app.records.sentences import findings_table, score_text, what_left_the_sites
from server_app.records.summary import SiteSummary, SpotCheckSummary, Summary
from server_app.report import figures
from server_app.report.diagnostics import measure
from server_app.report.thresholds import coverage_section, thresholds_section
from server_app.report.verdict import card_section, heading, limits_section, verdict

_MOST_WARNINGS = 20
_TERMS = (
    f"{RECALL} Its precision is the share that is right when the model names it. Its AUROC is the "
    "chance that one of its images scores above another image: 0.5 for a guess, and 1 at best."
)
_FINDINGS = (
    "A finding's AUROC is the chance that an image with it scores above one without it. Its "
    "average precision is the share of alarms that are real, as a mean over all thresholds. "
    "`fedltf predict` names it from its threshold up, and then finds the share under Recall. "
    "Missed labels are a share of the images that have it, and false labels a share of those that "
    "are labelled with it. Both are ranges, since a weak model cannot tell its errors from theirs."
)
_LOCATION_OVERRIDES = ("output_dir=", "pretrain.from=")


def write_report(folder: RunFolder, spot_check: SpotCheckSummary | None = None) -> None:
    """`spot_check` is one that was made of this run after it had ended."""
    settings, summary, lines = folder.read_settings(), folder.summary(), folder.read_metrics()
    summary.spot_check = spot_check or summary.spot_check
    diagnostics, classes = Diagnostics.of(folder), summary.classes
    rounds = [figures.accuracy_by_round, figures.loss_by_round, figures.clean_against_corrupted]
    is_deployed, is_secure = settings.runtime == "deploy", summary.privacy.secure_aggregation
    sections = [
        *verdict(
            summary, f"fedltf review {'SITE_DIR' if is_deployed else shlex.quote(str(folder.path))}"
        ),
        _warnings(summary),
        card_section(folder.path.name, settings, summary),
        limits_section(summary),
        Section("What left the sites", what_left_the_sites(settings)),
        _classes(diagnostics, summary),
        thresholds_section(_curves(folder), summary, corrected=settings.sums_features),
        coverage_section(
            diagnostics,
            tested=summary.test_accuracy is not None,
            worth=min(1, (summary.scored_groups or math.inf) / max(1, summary.scored_images)),
        ),
        Section("Sites", tables=[_sites(summary), *_gains(summary)]),
        Section("", charts=figures.site_maps(diagnostics, classes, by_site=not is_secure)),
        _links(folder),
        Section("The run", _setting(settings, summary), tables=[_phases(summary)] if lines else []),
        Section("Rounds", charts=_drawn(*(draw(lines) for draw in rounds if len(lines) > 1))),
        Section(
            "Features", charts=[figures.tsne(each, classes) for each in diagnostics.embeddings]
        ),
        _cost(summary),
        _repeat(settings),
    ]
    write_page(folder.path, f"FedLTF report: {summary.method}", heading(summary), sections)


def _curves(folder: RunFolder) -> Curves | None:
    return read_calibration(folder.path).curves if (folder.path / MODEL_FILE).is_file() else None


def _drawn(*charts: Chart | None) -> list[Chart]:
    return [each for each in charts if each]


def _setting(settings: Settings, summary: Summary) -> list[str]:
    sentences = [
        f"Preset {settings.preset}, seed {settings.seed}, {noise_text(settings, summary.sites)}. "
        f"It took {format_duration(summary.seconds)} on {summary.hardware}.",
        *told_text(settings),
    ]
    if any(phase.name == "probe" for phase in summary.phases):
        sentences.append("The probe is the last layer, trained while the backbone stays as it is.")
    if summary.resumes:
        sentences.append(f"Times that it was stopped and resumed: {len(summary.resumes)}.")
    # Its text may name files, which a report must not.
    return [" ".join(sentences), *["See summary.json for the error."] * bool(summary.error)]


def _warnings(summary: Summary) -> Section:
    shown = [without_files(migrated_warning(each)) for each in summary.warnings[:_MOST_WARNINGS]]
    more = len(summary.warnings) - len(shown)
    return Section("Warnings", [*shown, *[f"summary.json has {more:,} more."] * (more > 0)])


def _links(folder: RunFolder) -> Section:
    pages = {"report": REPORT_FILE, "labels that look wrong": "suspects.html"}
    links = [
        (f"{unquote(site.name)}: {text}", f"sites/{site.name}/{file}")
        for site in sorted(folder.path.glob("sites/*"))
        for text, file in pages.items()
        if (site / file).is_file()
    ]
    links += [("The data's problems", "problems.csv")] * (folder.path / "problems.csv").is_file()
    text = (
        "These show or name images, so pass this report on without them. A site's report says "
        "whether it has blended the model with one of its own. The scores here are for no blend."
    )
    return Section("Further pages", [text] * bool(links), links=links)


def _phases(summary: Summary) -> PageTable:
    score = partial(score_text, summary)
    header = ["Phase", "Rounds", "Last round", "Best round", "Holdout agreement"]
    rows = [
        [
            phase.name,
            str(phase.rounds),
            score(phase.test_accuracy),
            f"{score(phase.best_test_accuracy)} ({phase.best_round})" if phase.best_round else "",
            score(phase.holdout_agreement),
        ]
        for phase in summary.phases
        if phase.rounds
    ]
    return PageTable(header, rows).without_blank_columns()


def _classes(diagnostics: Diagnostics, summary: Summary) -> Section:
    if not summary.target.exclusive:
        tables = [PageTable(*findings_table(summary))] if summary.per_class else []
        return Section("Findings", [_FINDINGS] * len(tables), tables=tables)
    if diagnostics.confusion:
        matrix = np.array(diagnostics.confusion)
        counts, texts = [matrix.sum(axis=1), matrix.sum(axis=0), matrix.diagonal()], []
        if abs((now := 100 * matrix.trace() / matrix.sum()) - (summary.test_accuracy or 0)) > 0.1:
            texts = [f"These were measured later, and give {now:.1f}%. The data may have changed."]
    elif diagnostics.holdout:
        counts, texts = list(np.array(diagnostics.holdout)), []
    else:
        return Section("Classes")

    rows = [
        [
            scored.name,
            f"{each['images']:,}",
            "not scored"
            if scored.recall is None
            else percent(scored.recall, decimals_for(scored.images)),
            interval_cell(scored.interval) if scored.interval else "",
            percent(each["precision"], decimals_for(scored.images)),
            "" if scored.auroc is None else f"{scored.auroc:.2f}",
        ]
        for each, scored in zip(
            ClassCounts(np.array(counts)).per_class(), summary.per_class or (), strict=False
        )
    ]
    auroc = "AUROC, this grade or worse" if summary.predicts == "grade" else "AUROC"
    confusion = _drawn(figures.confusion(diagnostics, summary.classes))
    table = PageTable(["Class", "Images", "Recall", "95% interval", "Precision", auroc], rows)
    return Section("Classes", [_TERMS, *texts], confusion, [table.without_blank_columns()])


def _sites(summary: Summary) -> PageTable:
    def rate(value: float | None) -> str:
        return percent(None if value is None else 100 * value)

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
            percent(site.test_accuracy, decimals_for(site.test_images)),
            percent(site.holdout_agreement, 0),
            percent(site.as_new_site, 0),
            str(site.rounds_missed or ""),
        ]
        for site in summary.sites
    ]
    header += ["Test accuracy", "Agreement with its labels", "As a new site", "Rounds missed"]
    return PageTable(header, rows).without_blank_columns()


def _gains(summary: Summary) -> list[PageTable]:
    rows = [
        [
            site.name,
            f"{site.compared_images:,}",
            *(percent(x, decimals_for(site.compared_groups)) for x in (site.alone, site.federated)),
        ]
        for site in summary.sites
        if site.alone is not None
    ]
    header = ["Site", "Its images scored", "Alone", "Shared model"]
    return [PageTable(header, rows, "What joining gave each site")] if rows else []


def _cost(summary: Summary) -> Section:
    if not (phases := [phase for phase in summary.phases if phase.rounds]):
        return Section("Cost")
    rows = [
        [
            p.name,
            format_duration(p.seconds),
            f"{p.bytes_down / 1e6:,.1f} MB",
            f"{p.bytes_up / 1e6:,.1f} MB",
        ]
        for p in phases
    ]
    texts = [
        f"{phase.name} was taken from another run. Its cost is that run's."
        for phase in summary.phases
        if phase.reused_from
    ]
    table = PageTable(["Phase", "Time", "Sent to sites", "Received"], rows)
    return Section("Cost", texts, _drawn(figures.time_by_phase(phases)), [table])


def _repeat(settings: Settings) -> Section:
    text = "config.yaml has every setting."
    if settings.overrides is None:
        return Section("Repeat it", [f"This run did not record its command. {text}"])
    start = ["deploy", "run", "DEPLOYMENT"] if settings.runtime == "deploy" else ["run"]
    overrides = [each for each in settings.overrides if not each.startswith(_LOCATION_OVERRIDES)]
    return Section("Repeat it", [text], command=shlex.join(["fedltf", *start, *overrides]))


def lacks_report(folder: RunFolder) -> bool:
    """Say whether a completed run was stopped as it drew, and did not fail to."""
    failed = folder.summary().report_error is not None
    drawn = Diagnostics.of(folder).measured and (folder.path / REPORT_FILE).is_file()
    return folder.read_settings().report.draw and not (drawn or failed)


def draw_again(folder: RunFolder, spot_check: SpotCheckSummary | None = None) -> None:
    settings, summary = folder.read_settings(), folder.summary()
    if summary.status == "completed" and not Diagnostics.of(folder).measured:
        try:
            if must_download(settings.data):
                raise DataError(f"{settings.data.type} is not on this machine.")
            dataset = load_dataset(settings.data)
            if list(dataset.classes) != summary.classes:
                raise DataError("Its classes have changed.")
            measure(folder, settings, dataset, choose_hardware("auto", "fp32").device)
        except FedLTFError as error:
            emit(Event("warning", f"The figures that need the run's data are left out. {error}"))
    write_report(folder, spot_check)
