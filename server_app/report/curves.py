"""Figures of a run's rounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedltf_core.storage.page import Chart
from server_app.records.summary import PhaseSummary
from server_app.report.canvas import drawing, legend_below, series_style, short_label

Lines = Sequence[Mapping[str, Any]]  # Those of metrics.jsonl, one for each round.

_MAX_MARKERS = 20


def accuracy_by_round(lines: Lines) -> Chart | None:
    caption = "The global model on the test set. A phase without a classifier has no accuracy."
    chart = Chart("accuracy", "Accuracy by round", caption)
    return _by_phase(chart, lines, "test_accuracy", "Test accuracy (%)")


def loss_by_round(lines: Lines) -> Chart | None:
    caption = (
        "The sites' mean. Each phase has its own loss, so levels do not compare across phases."
    )
    return _by_phase(Chart("loss", "Training loss by round", caption), lines, "loss", "Loss")


def clean_against_corrupted(lines: Lines) -> Chart | None:
    series = {"Right labels": "clean_loss", "Wrong labels": "corrupted_loss"}
    if not any(line.get("corrupted_loss") is not None for line in lines):
        return None
    chart = Chart(
        "clean-and-corrupted",
        "Loss on right and on wrong labels",
        "The global model's cross-entropy against the given labels, on a fixed sample of the "
        "training images. The gap closes as the model learns the wrong labels.",
    )
    with drawing(chart) as axes:
        handles = [_plot(axes, lines, key, n) for n, key in enumerate(series.values())]
        _finish(axes, lines, "Cross-entropy")
        legend_below(axes, handles, list(series))
    return chart


def time_by_phase(phases: Sequence[PhaseSummary]) -> Chart | None:
    if len(phases) < 2:
        return None
    chart = Chart("time", "Time by phase")
    with drawing(chart, 0.8 + 0.35 * len(phases)) as axes:
        places = range(len(phases))
        seconds = [phase.seconds for phase in phases]
        axes.barh(places, seconds, color=[series_style(number)["color"] for number in places])
        axes.set_yticks(places, [short_label(phase.name) for phase in phases])
        axes.invert_yaxis()
        axes.set_xlabel("Seconds")
    return chart


def _by_phase(chart: Chart, lines: Lines, key: str, y_label: str) -> Chart | None:
    if not any(line.get(key) is not None for line in lines):
        return None
    with drawing(chart) as axes:
        handles = {}
        for number, phase in enumerate(dict.fromkeys(line["phase"] for line in lines)):
            of_phase = [line if line["phase"] == phase else {} for line in lines]
            if any(line.get(key) is not None for line in of_phase):
                handles[short_label(phase)] = _plot(axes, of_phase, key, number)
        _finish(axes, lines, y_label)
        legend_below(axes, list(handles.values()), list(handles))
    return chart


def _plot(axes: Axes, lines: Lines, key: str, number: int) -> Any:
    points = [(n, line[key]) for n, line in enumerate(lines, 1) if line.get(key) is not None]
    rounds, values = [n for n, _ in points], [value for _, value in points]
    return axes.plot(
        rounds, values, markevery=1 + len(lines) // _MAX_MARKERS, **series_style(number)
    )[0]


def _finish(axes: Axes, lines: Lines, y_label: str) -> None:
    for number in range(1, len(lines)):
        if lines[number]["phase"] != lines[number - 1]["phase"]:
            axes.axvline(number + 0.5, color="0.75", linewidth=0.8, zorder=0)
    axes.set(xlabel="Round of the run", ylabel=y_label, xlim=(0.5, len(lines) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
