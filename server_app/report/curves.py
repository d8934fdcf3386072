"""Figures of a run's rounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from server_app.records.summary import Summary
from server_app.report.canvas import Chart, drawing, label, legend_below, look

Lines = Sequence[Mapping[str, Any]]

_MOST_MARKERS = 20


def accuracy_by_round(lines: Lines) -> Chart | None:
    caption = "The global model on the test set. A phase without a classifier has no accuracy."
    picture = Chart("accuracy", "Accuracy by round", caption)
    return _by_phase(picture, lines, "test_accuracy", "Test accuracy (%)")


def loss_by_round(lines: Lines) -> Chart | None:
    caption = (
        "The sites' mean. Each phase has its own loss, so levels do not compare across phases."
    )
    return _by_phase(Chart("loss", "Training loss by round", caption), lines, "loss", "Loss")


def clean_against_corrupted(lines: Lines) -> Chart | None:
    series = {"Right labels": "clean_loss", "Wrong labels": "corrupted_loss"}
    if not any(line.get("corrupted_loss") is not None for line in lines):
        return None
    picture = Chart(
        "clean-and-corrupted",
        "Loss on right and on wrong labels",
        "The global model's cross-entropy against the given labels, on a fixed sample of the "
        "training images. The gap closes as the model learns the wrong labels.",
    )
    with drawing(picture) as axes:
        handles = [_plot(axes, lines, key, n) for n, key in enumerate(series.values())]
        _finish(axes, lines, "Cross-entropy")
        legend_below(axes, handles, list(series))
    return picture


def time_by_phase(summary: Summary) -> Chart | None:
    if not summary.phases:
        return None
    picture = Chart("time", "Time by phase")
    with drawing(picture, 0.8 + 0.35 * len(summary.phases)) as axes:
        places = range(len(summary.phases))
        seconds = [phase.seconds for phase in summary.phases]
        axes.barh(places, seconds, color=[look(number)["color"] for number in places])
        axes.set_yticks(places, [label(phase.name) for phase in summary.phases])
        axes.invert_yaxis()
        axes.set_xlabel("Seconds")
    return picture


def _by_phase(picture: Chart, lines: Lines, key: str, meaning: str) -> Chart | None:
    if not any(line.get(key) is not None for line in lines):
        return None
    with drawing(picture) as axes:
        handles = {}
        for number, phase in enumerate(dict.fromkeys(line["phase"] for line in lines)):
            own = [line if line["phase"] == phase else {} for line in lines]
            if any(line.get(key) is not None for line in own):
                handles[label(phase)] = _plot(axes, own, key, number)
        _finish(axes, lines, meaning)
        legend_below(axes, list(handles.values()), list(handles))
    return picture


def _plot(axes: Axes, lines: Lines, key: str, number: int) -> Any:
    points = [(n, line[key]) for n, line in enumerate(lines, 1) if line.get(key) is not None]
    rounds, values = [n for n, _ in points], [value for _, value in points]
    return axes.plot(rounds, values, markevery=1 + len(lines) // _MOST_MARKERS, **look(number))[0]


def _finish(axes: Axes, lines: Lines, meaning: str) -> None:
    for number in range(1, len(lines)):
        if lines[number]["phase"] != lines[number - 1]["phase"]:
            axes.axvline(number + 0.5, color="0.75", linewidth=0.8, zorder=0)
    axes.set(xlabel="Round of the run", ylabel=meaning, xlim=(0.5, len(lines) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
