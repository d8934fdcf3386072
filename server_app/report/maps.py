"""Figures of classes and sites: heat maps and t-SNE."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axis import Axis
from numpy.typing import NDArray

from fedltf_core.storage.page import Chart
from server_app.records.diagnostics import Diagnostics, Embedding
from server_app.report.canvas import (
    drawing,
    legend_below,
    legend_height,
    series_style,
    short_labels,
)

_MAX_TICKS, _MAX_IN_LEGEND, _MAX_NUMBERED = 20, 20, 10
_MAX_VECTOR_CELLS = 1000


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
