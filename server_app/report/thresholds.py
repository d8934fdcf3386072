"""The report's parts on thresholds: each class's curve, and accuracy against the share answered."""

from collections.abc import Sequence

import numpy as np

from fedltf_core.metrics import CONFIDENCE_BINS, wilson_interval
from fedltf_core.storage.page import Chart, PageTable, Section, decimals_for, interval_cell, percent
from fedltf_core.thresholds import Curves, probability_text
from server_app.records.run_folder import Diagnostics
from server_app.records.summary import Summary
from server_app.report.figures import (
    drawing,
    legend_below,
    legend_height,
    series_style,
    short_labels,
)

_SENSITIVITIES = (0.8, 0.9, 0.95, 0.99)
_MOST_CLASSES, _FEW_CLASSES = 10, 3
_SHARES_LISTED = (1.0, 0.9, 0.75, 0.5, 0.25)


def thresholds_section(curves: Curves | None, summary: Summary, *, corrected: bool) -> Section:
    """`corrected` says whether the curves allow for wrong labels."""
    title, classes = "Thresholds", list(map(summary.target.alarm_name, range(len(summary.classes))))
    areas = {n: area for n in range(len(classes)) if curves and (area := curves.auroc(n))}
    if not (curves and areas):
        return Section(title)
    shown = sorted(sorted(areas, key=lambda number: areas[number])[:_MOST_CLASSES])
    rows = [
        [
            classes[number],
            percent(100 * point.sensitivity, 0),
            interval_cell(curves.interval(number, share)),
            probability_text(point.threshold),
            percent(100 * point.false_alarms, 0),
            percent(100 * point.real_alarms, 0),
        ]
        for number in shown
        for share in (_SENSITIVITIES if len(classes) <= _FEW_CLASSES else (0.95,))
        # Of ten images, nobody can tell where 99% would be found.
        if curves.images(number) * (1 - share) >= 1 and (point := curves.at(number, share))
    ]
    texts = [
        "To find a set share of one class, add `--sensitivity CLASS=0.95` to `fedltf predict`. It "
        "then raises an alarm from a threshold on that class's probability. False alarms are a "
        "share of the other images. Real alarms are a share of all alarms, if the classes are as "
        "common as in this data.",
        "These come from the sites' own images, each scored by a fit that left it out. "
        + ("They allow for" if corrected else "They do not allow for")
        + " the labels that look wrong. A row is left out if the class has too few images for it."
        + " These are the classes with the lowest curves." * (len(shown) < len(areas)),
    ]
    header = ["Class", "Sensitivity", "95% interval", "Threshold", "False alarms", "Real alarms"]
    return Section(
        title, texts, [_chart(curves, classes, shown)], [PageTable(header, rows)][: len(rows)]
    )


def _chart(curves: Curves, classes: Sequence[str], shown: Sequence[int]) -> Chart:
    chart = Chart("roc", "Sensitivity against false alarms", "A guess would follow the diagonal.")
    names = short_labels([classes[number] for number in shown])
    with drawing(chart, 3.2 + legend_height(names)) as axes:
        axes.plot([0, 100], [0, 100], color="0.8", linewidth=1)
        handles = [
            axes.plot(*100 * np.flipud(curves.curve(each)), markevery=[], **series_style(place))[0]
            for place, each in enumerate(shown)
        ]
        axes.set(xlabel="False alarms (%)", ylabel="Sensitivity (%)")
        legend_below(axes, handles, names)
    return chart


def coverage_section(diagnostics: Diagnostics, *, tested: bool, worth: float) -> Section:
    """Draw the curve with its 95% band, and list some values for `predict --min-confidence`.

    `worth` is what an image counts for in an interval: less than 1 if they come in groups.
    """
    title, measure = "Answering only when sure", "Accuracy" if tested else "Agreement"
    counts = np.array(diagnostics.confidences).reshape(2, -1)
    if not len(bins := np.flatnonzero(counts[0] > 0)):
        return Section(title)
    answered, correct = counts[:, ::-1].cumsum(axis=1)[:, ::-1][:, bins]
    shares, scores = answered / answered[0], 100 * correct / answered
    intervals = list(map(wilson_interval, worth * correct, worth * answered))
    chart = Chart(
        "coverage", f"{measure} against the share answered", "The band is the 95% interval."
    )
    with drawing(chart) as axes:
        axes.fill_between(100 * shares, *np.array(intervals).T, color="0.88", linewidth=0)
        axes.plot(100 * shares, scores, **series_style(0))
        axes.set(xlabel="Images answered (%)", ylabel=f"{measure} on those (%)", xlim=(0, 102))
    rows = [
        [
            f"{bins[at] / CONFIDENCE_BINS if at else 0:g}",
            percent(100 * shares[at], 0),
            percent(scores[at], decimals_for(worth * answered[at])),
            interval_cell(intervals[at]),
        ]
        for at in dict.fromkeys(int(np.abs(shares - share).argmin()) for share in _SHARES_LISTED)
    ]
    text = (
        "`fedltf predict --min-confidence` leaves the label blank where the model is less sure. "
        "The first column gives values for it."
    )
    table = PageTable(["From", "Answered", measure, "95% interval"], rows)
    return Section(title, [text], [chart], [table])
