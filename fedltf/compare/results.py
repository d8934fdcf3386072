"""What the runs of a sweep scored: a row each, and their means as Markdown and LaTeX tables.

Whatever a cell holds stays text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Self

from fedltf.compare.grid import Sweep
from fedltf.compare.runs import Run
from fedltf_core.events import printable
from fedltf_core.storage.files import FORMAT_VERSION
from fedltf_core.storage.page import PageTable
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text
from server_app.records.narration import told_text

_NOT_COMPARABLE = "†"
# An underscore inside a word means nothing in Markdown, and every method's name has some.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")
_WIDEST = 70  # Characters across a page.
_LATEX = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        # A row that began with one of these would be read as an argument of the `\\` before it.
        **{special: f"{{{special}}}" for special in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"\dag{}",
    }
)


@dataclass(frozen=True)
class Result:
    """What one run scored, in percent.

    `seconds` includes a stage 1 that was shared, so that it is what the run would take alone.
    """

    run: Run
    status: str
    test_accuracy: float | None = None
    best_test_accuracy: float | None = None
    holdout_agreement: float | None = None
    seconds: float | None = None

    @classmethod
    def of(cls, run: Run) -> Self:
        if (status := run.status) != "completed":
            return cls(run, status)
        summary = run.summary
        phases = summary["phases"]
        seconds = round(
            summary["seconds"] + sum(p["seconds"] for p in phases if p["reused_from"]), 2
        )
        if run.cell.protocol:
            scores = run.evaluation
            return cls(
                run, status, scores["test_accuracy"], seconds=round(seconds + scores["seconds"], 2)
            )
        bests = [p["best_test_accuracy"] for p in phases if p["best_test_accuracy"] is not None]
        best = max(bests, default=None)
        return cls(
            run, status, summary["test_accuracy"], best, summary["holdout_agreement"], seconds
        )

    def values_of(self, keys: Sequence[str]) -> tuple[str, ...]:
        return tuple(self.run.cell.values.get(key, "") for key in keys)


Metric = Callable[[Result], float | None]


def results_csv(sweep: Sweep, results: Sequence[Result]) -> str:
    figures = ("test_accuracy", "seconds", "best_test_accuracy", "holdout_agreement")

    def row(result: Result) -> list[str]:
        run, cell = result.run, result.run.cell
        numbers = [*(getattr(result, name) for name in figures), cell.published]
        return [
            *map(as_text, result.values_of(sweep.keys)),
            result.status,
            *("" if number is None else str(number) for number in numbers),
            "" if cell.published is None else str(cell.comparable).lower(),
            as_path(run.folder.path.name) if run.folder else "",
            as_text(str(run.error or "")),
        ]

    header = [*sweep.keys, "status", *figures, "published", "comparable", "folder", "error"]
    return csv_text(header, map(row, results))


def headline_metric(results: Sequence[Result]) -> tuple[str, Metric]:
    """Name the metric to rank by: test accuracy, or holdout agreement with no test set."""
    if any(each.holdout_agreement is not None for each in results) and all(
        each.test_accuracy is None for each in results
    ):
        return "Holdout agreement", lambda result: result.holdout_agreement
    return "Test accuracy", lambda result: result.test_accuracy


def grouped(results: Sequence[Result], keys: Sequence[str]) -> dict[tuple[str, ...], list[Result]]:
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        groups.setdefault(result.values_of(keys), []).append(result)
    return groups


def mean_and_deviation(
    results: Sequence[Result], metric: Metric
) -> tuple[float, float, int] | None:
    """Return the mean, the sample deviation and n of those that have a value."""
    values = [value for value in map(metric, results) if value is not None]
    return (fmean(values), stdev(values) if values[1:] else 0, len(values)) if values else None


def tables(sweep: Sweep, results: Sequence[Result]) -> list[PageTable]:
    """With several kinds of noise, each has a column and each metric a table."""
    column_keys = [key for key in sweep.keys if key.partition(".")[0] == "noise"]
    row_keys = [key for key in sweep.keys if key not in (*column_keys, "seed")]
    columns, rows = grouped(results, column_keys), grouped(results, row_keys)
    name, metric = headline_metric(results)
    metrics: dict[str, Callable[[Sequence[Result]], str]] = {
        f"{name} (%)": lambda group: _mean_text(group, metric, 2) + _published_text(group),
        "Best round (%)": lambda group: _mean_text(group, lambda r: r.best_test_accuracy, 2),
        "Seconds": lambda group: _mean_text(group, lambda r: r.seconds, 0),
    }
    if all(each.best_test_accuracy is None for each in results):
        del metrics["Best round (%)"]
    names = {
        values: list(values) or [group[0].run.cell.settings.method]
        for values, group in rows.items()
    }
    header = row_keys or ["method"]
    if len(columns) == 1:
        body = [
            [*names[v], *(text(group) for text in metrics.values())] for v, group in rows.items()
        ]
        return [PageTable([*header, *metrics], body, text_columns=len(header))]
    titles = [_column_title(column_keys, values) for values in columns]
    return [
        PageTable(
            [*header, *titles],
            [
                [*names[values], *(text(grouped(group, column_keys).get(c, [])) for c in columns)]
                for values, group in rows.items()
            ],
            title,
            len(header),
        )
        for title, text in metrics.items()
    ]


def table_notes(results: Sequence[Result]) -> list[str]:
    notes = ["Each cell is the mean ± the sample deviation over n seeds, after the last round."]
    if any(each.best_test_accuracy is not None for each in results):
        notes.append("The best round can be picked only with the test set.")
    if headline_metric(results)[0] != "Test accuracy":
        notes.append("The held-out labels may themselves be wrong, and get any added noise too.")
    cells = [each.run.cell for each in results if each.run.cell.published is not None]
    if cells:
        notes.append("In brackets is the figure of Zhan et al. (ACML 2024).")
    if not all(cell.comparable for cell in cells):
        notes.append(f"{_NOT_COMPARABLE} Not comparable: that needs preset=paper, unchanged.")
    unnamed = [r.run.cell.settings for r in results if "model" not in r.run.cell.values]
    if len({(each.preset, each.model.type) for each in unnamed}) > len({s.preset for s in unnamed}):
        notes.append(
            "The networks differ: "
            + ", ".join(sorted({f"{each.method} has {each.model.type}" for each in unnamed}))
            + ". Name a model to give all the same one."
        )
    given_rate = {r.run.cell.settings.method for r in results if told_text(r.run.cell.settings)}
    return notes + [f"{method} is told the noise rate." for method in sorted(given_rate)]


def _column_title(keys: Sequence[str], values: Sequence[str]) -> str:
    plain = ("noise", "noise.kind") + ("noise.rate",) * ("noise" in keys)
    words = [v if k in plain else f"{k}={v}" for k, v in zip(keys, values, strict=True) if v]
    return " ".join(words)


def _mean_text(results: Sequence[Result], metric: Metric, decimals: int) -> str:
    unfinished = [each.status for each in results if each.status != "completed"]
    if (spread := mean_and_deviation(results, metric)) is None:
        return unfinished[0] if unfinished else ""
    mean, deviation, count = spread
    plus_minus = f" ± {deviation:.{decimals}f}" if count > 1 else ""
    missing = f", {len(unfinished)} missing" if unfinished else ""
    return f"{mean:.{decimals}f}{plus_minus} (n={count}{missing})"


def _published_text(results: Sequence[Result]) -> str:
    if not results or (cell := results[0].run.cell).published is None:
        return ""
    return f" [{cell.published:.2f}{'' if cell.comparable else _NOT_COMPARABLE}]"


def markdown(tables: Sequence[PageTable], notes: Sequence[str]) -> str:
    def escaped(text: str) -> str:
        return _MARKDOWN_SPECIAL.sub(lambda match: f"\\{match[0]}", _one_line(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    parts = [f"<!-- format_version: {FORMAT_VERSION} -->\n"]
    for table in tables:
        header, *rows = (line([escaped(c) for c in row]) for row in (table.header, *table.rows))
        rule = line(["---" if side == "l" else "---:" for side in _alignments(table)])
        parts += [f"**{escaped(table.title)}**\n"] * bool(table.title) + [
            header + rule + "".join(rows)
        ]
    return "\n".join([*parts, " ".join(map(escaped, notes)) + "\n"])


def latex(tables: Sequence[PageTable], notes: Sequence[str]) -> str:
    """A table with many columns is scaled to the page, which needs the package graphicx."""

    def escaped(text: str) -> str:
        return _one_line(text).translate(_LATEX)

    lines = [f"% format_version: {FORMAT_VERSION}"]
    for table in tables:
        header, *rows = (
            " & ".join(map(escaped, row)) + r" \\" for row in (table.header, *table.rows)
        )
        caption = escaped(" ".join([f"{table.title}."] * bool(table.title) + [*notes]))
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
        body = [rf"\begin{{tabular}}{{{_alignments(table)}}}", r"\hline", header, r"\hline", *rows]
        body += [r"\hline", r"\end{tabular}"]
        if (
            sum(max(map(len, each)) for each in zip(table.header, *table.rows, strict=True))
            > _WIDEST
        ):
            body = [r"\resizebox{\linewidth}{!}{% Needs \usepackage{graphicx}.", *body, "}"]
        lines += [*body, r"\end{table}", ""]
    return "\n".join(lines)


def _alignments(table: PageTable) -> str:
    return "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())
