"""One style for every figure: a column's width, and colours that all readers can tell apart."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedltf_core.events import printable
from fedltf_core.storage.page import Chart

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
