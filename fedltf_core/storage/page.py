"""The page that every report is. It lives in Python because Flower's bundle drops HTML files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment

from fedltf_core import __version__
from fedltf_core.events import printable
from fedltf_core.storage.files import FORMAT_VERSION, write_text

REPORT_FILE = "report.html"
RECALL = "A class's recall is the share of its images that the model finds."

_COMMAND = re.compile(r"`((?:fedltf |--)[^`]*)`")

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="format_version" content="{{ format_version }}">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{{ title }}</title>
<style>
body { font: 16px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem; line-height: 1.25; margin: .5rem 0 }
h2 { font-size: 1.15rem; border-bottom: 1px solid #ccc; margin: 2rem 0 .75rem }
.figures { display: grid; gap: 1.5rem 2rem; margin: 1rem 0;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 20rem), 1fr)) }
.figures:not(:has(*)) { display: none }
figure { margin: 0; min-width: 0 }
svg { width: 100%; height: auto; display: block }
figure b, caption { font-weight: 600; text-align: left }
figcaption, footer { font-size: .85rem; color: #555 }
footer { margin-top: 2rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #e3e3e3 }
th { overflow-wrap: normal; vertical-align: bottom; border-color: #888 }
td { white-space: nowrap }
.text { text-align: left; white-space: normal; padding-left: 0 }
td.text { min-width: 5em; max-width: 32em }
img { width: 5.2rem; margin: .25rem .25rem 0 0; border-radius: 4px }
ul { columns: 18rem; padding-left: 1.2rem }
code { background: #f4f4f4; padding: 0 .2em; display: inline-block; max-width: 100%;
  box-sizing: border-box }
pre { white-space: pre-wrap; background: #f4f4f4; padding: .75rem }
@media (min-width: 46rem) { .figures { grid-template-columns: 1fr 1fr } }
@media (max-width: 30rem) {
  table { font-size: .75rem } th, td { padding: .2rem .1rem } td.text { min-width: 4em }
}
@media print {
  body { font-size: 10pt; padding: 0 }
  .figures { grid-template-columns: 1fr 1fr }
  .table { overflow: visible }
  table { font-size: 8pt }
  td { white-space: normal }
  figure, tr, pre { break-inside: avoid }
  h2, caption { break-after: avoid }
}
</style>
<h1>{{ result }}</h1>
{% for section in sections if section %}
{% if section.title %}<h2>{{ section.title }}</h2>{% endif %}
{% for text in section.texts %}
<p>{% for part in commands.split(text) %}
{% if loop.index is even %}<code>{{ part }}</code>{% else %}{{ part }}{% endif %}
{% endfor %}</p>
{% endfor %}
{% if section.command %}<pre>{{ section.command }}</pre>{% endif %}
{% if section.links %}
<ul>{% for text, path in section.links %}
<li><a href="{{ path|urlencode }}">{{ text }}</a></li>
{% endfor %}</ul>
{% endif %}
{% for title, pictures in section.pictures %}
<p><b>{{ title }}</b><br>
{% for picture in pictures %}<img alt="" src="data:image/jpeg;base64,{{ picture }}">{% endfor %}
</p>
{% endfor %}
{% set beside = section.charts|length == 1 and section.tables %}
<div class="figures">
{% for chart in section.charts %}
<figure><b>{{ chart.title }}</b>
<div role="img" aria-label="{{ chart.title }}">{{ svg(chart) }}</div>
{% if chart.caption %}<figcaption>{{ chart.caption }}</figcaption>{% endif %}
</figure>
{% endfor %}
{% if not beside %}</div>{% endif %}
{% for table in section.tables %}
<div class="table" tabindex="0"><table>
{% if table.title %}<caption>{{ table.title }}</caption>{% endif %}
{% if table.header %}
<thead><tr>{% for cell in table.header %}
<th{% if loop.index <= table.text_columns %} class="text"{% endif %}>{{ cell }}</th>
{%- endfor %}</tr></thead>
{% endif %}
{% for row in table.rows %}
<tr>{% for cell in row %}
<td{% if loop.index <= table.text_columns %} class="text"{% endif %}>{{ cell }}</td>
{%- endfor %}</tr>
{% endfor %}
</table></div>
{% endfor %}
{% if beside %}</div>{% endif %}
{% endfor %}
<footer>FedLTF {{ version }}.
{% if sections|selectattr("charts")|list %}Each figure is also an SVG file in figures/.{% endif %}
</footer>
</html>
"""


@dataclass
class Chart:
    """A figure in a report.

    `name` is the stem of its file. `svg` is set when the drawing is done.
    """

    name: str
    title: str
    caption: str = ""
    svg: str = ""


@dataclass(frozen=True)
class PageTable:
    """A table in a report. The first `text_columns` hold names, and the others figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    text_columns: int = 1

    def without_blank_columns(self) -> "PageTable":
        kept = [n for n in range(len(self.header)) if any(row[n] for row in self.rows)]
        header, *rows = ([row[n] for n in kept] for row in (self.header, *self.rows))
        return PageTable(header, rows, self.title, sum(n < self.text_columns for n in kept))


@dataclass(frozen=True)
class Section:
    """A heading, and what stands under it. An empty one is left out of the page.

    Attributes:
        texts: Paragraphs. A command of ours in backticks is set as code.
        links: Each one's text, and its path from the page.
        pictures: Rows of them, each with a title and JPEG files in base64.
    """

    title: str
    texts: Sequence[str] = ()
    charts: Sequence[Chart] = field(default_factory=list)
    tables: Sequence[PageTable] = ()
    command: str = ""
    links: Sequence[tuple[str, str]] = ()
    pictures: Sequence[tuple[str, Sequence[str]]] = ()

    def __bool__(self) -> bool:
        return bool(self.texts or self.charts or self.tables or self.command or self.links)


def write_page(folder: Path, title: str, result: str, sections: Sequence[Section]) -> None:
    """Write report.html, with `result` as its heading, and each chart as a file in figures/."""
    for chart in (each for section in sections for each in section.charts):
        write_text(folder / "figures" / f"{chart.name}.svg", chart.svg)
    write_text(folder / REPORT_FILE, page_text(title, result, sections))


def page_text(title: str, result: str, sections: Sequence[Section]) -> str:
    environment = Environment(autoescape=True, trim_blocks=True)
    # Matplotlib has escaped the text in its own output.
    as_markup = environment.filters["safe"]
    page = environment.from_string(_PAGE).render(
        title=title,
        result=result,
        sections=sections,
        svg=lambda chart: as_markup(chart.svg),
        commands=_COMMAND,
        version=__version__,
        format_version=FORMAT_VERSION,
    )
    return printable(page)


def decimals_for(images: float | None) -> int:
    """Return how many decimals a percentage of so many independent images deserves."""
    return int((images or 0) >= 1000)


def percent(value: float | None, decimals: int = 1) -> str:
    return "" if value is None else f"{value:.{decimals}f}%"


def interval_text(interval: tuple[float, float] | None, decimals: int = 1) -> str:
    """Spell out an interval whose ends are percentages."""
    return " to ".join(percent(end, decimals) for end in interval or ())


def interval_cell(interval: tuple[float, float] | None) -> str:
    """Write it short enough for a table on a phone."""
    return f"{interval[0]:.0f}\N{EN DASH}{interval[1]:.0f}%" if interval else ""
