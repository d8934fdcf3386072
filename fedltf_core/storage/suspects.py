"""suspects.csv, written and read back, and the page that shows the suspects."""

import base64
import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np
from jinja2 import Environment
from PIL import Image
from torch import Tensor

from fedltf_core.arrays import Pixels
from fedltf_core.probe.suspects import FLAGGED_ABOVE, LabelScores
from fedltf_core.storage.files import FORMAT_VERSION, write_text
from fedltf_core.storage.spreadsheet import as_path, as_text, csv_text
from fedltf_core.tables.source import without_guard
from fedltf_core.targets import Target

_MOST_SHOWN = 300
_THUMBNAIL_SIDE = 128
_PAGE = """\
<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="format_version" content="{{ version }}">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Suspect labels: {{ owner }}</title>
<style>
:root { color-scheme: light dark; }
body { font: 16px/1.4 system-ui, sans-serif; max-width: 72rem; margin: auto; padding: 1rem;
       overflow-wrap: anywhere; }
section { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(9rem, 1fr)); }
figure { margin: 0; font-size: .875rem; break-inside: avoid; }
img { width: 100%; aspect-ratio: 1; display: block; border-radius: 4px; }
small { opacity: .7; }
</style>
</head>
<body>
<h1>Suspect labels: {{ owner }}</h1>
<p>The model disputes {{ flagged|length }} of {{ labelled }} labels.
{{ table }} lists every image. These are a model's guesses, so look at the original before you
change a label. This page holds copies of the images; guard it as you guard them.</p>
{% if reviewable %}
<p>To keep or correct these labels, and have the next run learn from that, run
<code>fedltf review</code> on this page's folder. <a href="report.html">The site's report</a> says
how good the model is here.</p>
{% endif %}
{% for heading, rows in [("Look at these again", flagged), ("No label", unlabelled)] if rows %}
<h2>{{ heading }}</h2>
{% if rows|length > most %}<p>The first {{ most }} of {{ rows|length }}.</p>{% endif %}
<section>
{% for row in rows[:most] %}
<figure><img alt="" src="data:image/jpeg;base64,{{ thumbnail(row) }}"><figcaption>
{% if row.given %}Given: <bdi>{{ row.given }}</bdi><br>{% endif %}
Suggested: <b><bdi>{{ row.suggested }}</bdi></b><br>
{% if row.votes %}Votes: <bdi>{{ row.votes }}</bdi><br>{% endif %}
<small>{% if row.given %}Score {{ "%.2f"|format(row.score) }}<br>{% endif %}
<bdi>{{ row.path }}</bdi></small>
</figcaption></figure>
{% endfor %}
</section>
{% endfor %}
</body>
</html>
"""
SUSPECTS_FILE = "suspects.csv"


@dataclass(frozen=True)
class Suspect:
    """One row of suspects.csv.

    `given` is empty for an image without a label, and `row` says where its pixels are.
    """

    path: str
    given: str
    suggested: str
    score: float
    row: int
    votes: str = ""
    urgency: float = 0

    @property
    def flagged(self) -> bool:
        return self.score > FLAGGED_ABOVE


def suspects_of(
    by_question: Sequence[LabelScores],
    paths: Iterable[str],
    labels: Tensor,
    rows: Iterable[int],
    target: Target,
    votes: Sequence[str] = (),
) -> list[Suspect]:
    """Pair each score with its image's path, given label, row among the pixels, and any votes."""
    images = list(zip(paths, rows, votes or [""] * len(labels), strict=True))
    suspects, names = [], [*target.choices, ""]
    for number, (own, given) in enumerate(zip(by_question, target.chosen(labels).T, strict=True)):
        suggested = own.suggested + number * target.width
        urgency = target.urgency(own.scores.numpy(), (suggested - given).abs().numpy())
        columns = (each.tolist() for each in (given, suggested, own.scores, urgency))
        suspects += [
            Suspect(path, names[label], names[other], score, row, tally, rank)
            for (path, row, tally), label, other, score, rank in zip(images, *columns, strict=True)
        ]
    return suspects


def worst_first(suspects: Iterable[Suspect]) -> list[Suspect]:
    return sorted(suspects, key=lambda each: (not each.given, -each.urgency, -each.score, each.row))


def write_suspects(
    table: Path,
    suspects: Sequence[Suspect],
    images: Pixels,
    *,
    owner: str,
    reviewable: bool = True,
    write: Callable[[Path, str], None] = write_text,
) -> Path | None:
    """Write the table, and the page beside it. Return the page; a pipe or a device gets none."""
    write(table, _csv(suspects))
    if not table.is_file():
        return None
    page = table.with_suffix(".html")
    write(page, _page(suspects, images, owner=owner, table=table.name, reviewable=reviewable))
    return page


def thumbnail(images: Pixels, row: int) -> str:
    """Return a small JPEG file in base64."""
    pixels = images[np.array([row])][0]
    image = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(content := io.BytesIO(), "JPEG", quality=90)
    return base64.b64encode(content.getvalue()).decode()


def _csv(suspects: Sequence[Suspect]) -> str:
    has_votes = any(each.votes for each in suspects)
    return csv_text(
        ["path", "given_label", "suggested_label", "score", "flagged", *["votes"] * has_votes],
        (
            [
                as_path(s.path),
                as_text(s.given),
                as_text(s.suggested),
                f"{s.score:.6f}",
                str(s.flagged).lower(),
                *[as_text(s.votes)] * has_votes,
            ]
            for s in worst_first(suspects)
        ),
    )


def _page(
    suspects: Iterable[Suspect],
    images: Pixels,
    *,
    owner: str,
    table: str,
    reviewable: bool,
) -> str:
    ranked = worst_first(suspects)
    return (
        Environment(autoescape=True, trim_blocks=True)
        .from_string(_PAGE)
        .render(
            version=FORMAT_VERSION,
            owner=owner,
            table=table,
            reviewable=reviewable,
            labelled=sum(bool(each.given) for each in ranked),
            flagged=[each for each in ranked if each.flagged],
            unlabelled=[each for each in ranked if not each.given],
            most=_MOST_SHOWN,
            thumbnail=lambda suspect: thumbnail(images, suspect.row),
        )
    )


def read_suspects(site: Path, paths: Sequence[str]) -> list[dict[str, str]]:
    """Return each of those images' cells by column; none for an image that is not listed."""
    with _opened(site) as stream:
        rows = csv.reader(stream)
        header = next(rows, [])
        by_path = {
            cells[0]: dict(zip(header, map(without_guard, cells), strict=False))
            for cells in filter(None, rows)
        }
    return [by_path.get(as_path(p).encode(errors="backslashreplace").decode(), {}) for p in paths]


def read_votes(site: Path, paths: Sequence[str]) -> list[str]:
    """Return how the raters labelled each image. Only data with several raters has the column."""
    with _opened(site) as stream:
        if "votes" not in stream.readline():
            return [""] * len(paths)
    return [cells.get("votes", "") for cells in read_suspects(site, paths)]


def _opened(site: Path) -> TextIO:
    return (site / SUSPECTS_FILE).open(encoding="utf-8-sig", errors="replace", newline="")
