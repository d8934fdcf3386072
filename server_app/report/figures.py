"""The figures of a run's rounds, classes and sites, all in one style."""

import io
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedltf_core.events import printable
from fedltf_core.storage.page import Chart
from server_app.records.run_folder import Diagnostics, Embedding
from server_app.records.summary import PhaseSummary

# Okabe and Ito's palette without the yellow, which vanishes on paper; then three more.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#999933", "#882255", "#888888"),
)
_MARKERS = "os^DvP*X<"
_DASHES = ("-", "--", "-.", ":")
_WIDTH_INCHES = 4.4
_LONGEST_LABEL = 16
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A class may be called $5.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "savefig.dpi": 200,
}
Lines = Sequence[Mapping[str, Any]]  # Those of metrics.jsonl, one for each round.
_MAX_MARKERS = 20
_MAX_TICKS, _MAX_IN_LEGEND, _MAX_NUMBERED = 20, 20, 10
_MAX_VECTOR_CELLS = 1000


@contextmanager
def drawing(chart: Chart, height: float = 3.0) -> Iterator[Axes]:
    """Yield axes, `height` inches high, and put their SVG into the chart at the end."""
    with (
        mpl.rc_context(),
        warnings.catch_warnings(action="ignore"),
    ):  # Of glyphs: the browser draws.
        mpl.rcdefaults()  # A user's own style might call for LaTeX.
        mpl.rcParams.update({**_STYLE, "svg.hashsalt": chart.name})
        figure = Figure((_WIDTH_INCHES, height), layout="constrained")
        yield figure.add_subplot()
        unset = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text := io.StringIO(), format="svg", metadata=unset)
    chart.svg = text.getvalue()[text.getvalue().index("<svg") :]


def series_style(number: int) -> dict[str, Any]:
    """Tell a series from the others by more than its colour."""
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "linestyle": _DASHES[number % len(_DASHES)],
    }


def short_label(text: str, longest: int = _LONGEST_LABEL) -> str:
    """Make a user's text safe to draw, and cut out its middle if it is too long."""
    shown = " ".join(printable(text).replace("\ufffe", "").replace("\uffff", "").split())
    return (
        shown if len(shown) <= longest else f"{shown[: longest // 2 - 1]}…{shown[-longest // 2 :]}"
    )


def short_labels(names: Sequence[str]) -> list[str]:
    """Shorten names. If some would then look alike, keep what differs, or else number them."""
    labels = [short_label(name) for name in names]
    if len(set(labels)) < len(labels):
        head = len(os.path.commonprefix(list(names)))  # noqa: RUF071
        tail = len(os.path.commonprefix([name[head:][::-1] for name in names]))  # noqa: RUF071
        middles = (name[head : len(name) - tail] for name in names)
        labels = [short_label("…" * bool(head) + x + "…" * bool(tail)) for x in middles]
    is_clear = len(set(labels)) == len(labels)
    return labels if is_clear else [f"{n}. {label}" for n, label in enumerate(labels, 1)]


def legend_below(axes: Axes, handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """Name series outright: matplotlib would drop one whose own label starts with `_`."""
    columns = legend_columns(names)
    axes.figure.legend(handles, names, loc="outside lower center", ncols=columns, **options)


def legend_columns(names: Sequence[str]) -> int:
    return max(1, min(4, 62 // (max(map(len, names), default=0) + 8)))


def legend_height(names: Sequence[str]) -> float:
    """Return the inches that a legend of these names needs."""
    lines = max((len(name.splitlines()) for name in names), default=0)
    return 0.2 * lines * -(-len(names) // legend_columns(names))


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


def confusion(diagnostics: Diagnostics, classes: Sequence[str]) -> Chart | None:
    if not (counts := np.array(diagnostics.confusion or diagnostics.label_confusion, float)).any():
        return None
    row = (
        "true class of the test set"
        if diagnostics.confusion
        else "label, which may be wrong. Deployed sites leave out their small counts"
    )
    chart = Chart("confusion", "Confusion", f"Each row is a {row}.")
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return _heat_map(chart, percentages, classes, classes, "Predicted class", "% of the row")


def site_maps(
    diagnostics: Diagnostics, classes: Sequence[str], *, by_site: bool = True
) -> list[Chart]:
    """Without `by_site`, show the total, which is all that secure sums let a coordinator see."""

    def draw(kind: str, counts: Mapping[str, list[int]]) -> Chart:
        counts = counts if by_site else {"All sites": np.sum(list(counts.values()), axis=0)}
        chart = Chart(f"sites-by-{kind}-label", f"Sites by {kind} label")
        values = np.array(list(counts.values()), np.float64)
        return _heat_map(chart, values, list(counts), classes, f"{kind.title()} label", "Images")

    kinds = {"given": diagnostics.given_counts, "true": diagnostics.true_counts}
    return [draw(kind, counts) for kind, counts in kinds.items() if counts]


def tsne(embedding: Embedding, classes: Sequence[str]) -> Chart:
    points, labels = np.array(embedding.points), np.array(embedding.labels)
    present = np.unique(labels).tolist()
    names = (
        short_labels([classes[each] for each in present]) if len(present) <= _MAX_IN_LEGEND else []
    )
    caption = f"t-SNE of {len(points):,} test images, marked by true class."
    chart = Chart(
        f"tsne-{embedding.phases[0]}",
        f"Features after {' and '.join(embedding.phases)}",
        caption if names else f"{caption} There are too many classes to name.",
    )
    with drawing(chart, 3.6 + legend_height(names)) as axes:
        handles = [
            axes.plot(
                *points[labels == each].T,
                **{**series_style(number), "linestyle": ""},
                markersize=3,
                markeredgewidth=0,
                alpha=0.8,
            )[0]
            for number, each in enumerate(present)
        ]
        axes.set_axis_off()
        if names:
            legend_below(axes, handles, names, markerscale=2.2, handletextpad=0, columnspacing=1)
    return chart


def _heat_map(
    chart: Chart,
    values: NDArray[np.float64],
    rows: Sequence[str],
    columns: Sequence[str],
    x_label: str,
    unit: str,
) -> Chart:
    with drawing(chart, min(4.4, 2 + 0.19 * len(rows))) as axes:
        large = values.size > _MAX_VECTOR_CELLS
        mesh = axes.pcolormesh(values, cmap="Blues", vmin=0, rasterized=large)
        bar = axes.figure.colorbar(mesh, label=unit, aspect=30)
        assert bar.solids is not None
        bar.solids.set(rasterized=True)
        _set_tick_labels(axes.xaxis, columns, rotation=90)
        _set_tick_labels(axes.yaxis, rows)
        axes.invert_yaxis()
        axes.set_xlabel(x_label)
        if max(values.shape) <= _MAX_NUMBERED and values.max() < 1000:
            for (row, column), value in np.ndenumerate(values):
                if round(value):
                    colour = "white" if value > 0.55 * values.max() else "black"
                    place = column + 0.5, row + 0.5
                    axes.text(*place, f"{value:.0f}", ha="center", va="center", size=7, c=colour)
    return chart


def _set_tick_labels(axis: Axis, names: Sequence[str], rotation: int = 0) -> None:
    shown = range(0, len(names), math.ceil(len(names) / _MAX_TICKS))
    texts = short_labels([names[number] for number in shown])
    axis.set_ticks([number + 0.5 for number in shown], texts, rotation=rotation, size=8)
