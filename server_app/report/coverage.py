"""Accuracy against the share of images answered, when the model abstains below a confidence."""

import numpy as np

from fedltf_core.metrics import CONFIDENCE_BINS, wilson_interval
from fedltf_core.storage.page import Chart, PageTable, Section, decimals_for, interval_cell, percent
from server_app.records.diagnostics import Diagnostics
from server_app.report.canvas import drawing, series_style

_SHARES_LISTED = (1.0, 0.9, 0.75, 0.5, 0.25)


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
