"""Tables as Markdown and as LaTeX. Whatever a cell holds stays text."""

import re
from collections.abc import Sequence

from fedltf_core.events import printable
from fedltf_core.storage.files import FORMAT_VERSION
from fedltf_core.storage.page import PageTable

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
