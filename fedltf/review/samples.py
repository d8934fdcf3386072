"""`fedltf check --page`: a few images of each class and site, as the model will get them."""

import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedltf.review.pictures import picture
from fedltf.saved_model.output import write_out
from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Rows, Split
from fedltf_core.data.shares import Share
from fedltf_core.errors import DataError
from fedltf_core.storage.files import PRIVATE
from fedltf_core.storage.page import Section, page_text

_PER_CLASS, _MOST_IMAGES = 8, 2000


def refuse_target(page: Path) -> None:
    if page.suffix.lower() not in (".html", ".htm"):
        raise DataError(f"--page {page} would be a web page. Name a file that ends in .html.")


def write_samples(page: Path, dataset: Dataset, shares: Mapping[str, Share]) -> None:
    parts = {name: (dataset.train, x.rows, x.given_labels) for name, x in shares.items()}
    if len(test := dataset.test):
        parts["The test set"] = test, np.arange(len(test)), test.labels
    count = min(_PER_CLASS, max(1, _MOST_IMAGES // (len(parts) * len(dataset.classes))))
    sections = [
        Section(name, [f"{len(part[1]):,} images."], pictures=list(_rows(dataset, *part, count)))
        for name, part in parts.items()
    ]
    title = "The images as the model will get them"
    write_out(page, page_text(title, title, sections), "--page", mode=PRIVATE)


def _rows(
    dataset: Dataset, split: Split, rows: Rows, labels: Labels, count: int
) -> Iterator[tuple[str, list[str]]]:
    """Take each class's images from all over its list, where the first few may be of one thing."""
    marked = [("No label", labels == NO_LABEL)]
    marked += [
        (x, dataset.target.has_class(labels, n).numpy()) for n, x in enumerate(dataset.classes)
    ]
    for name, own in ((name, rows[mask]) for name, mask in marked if mask.any()):
        shown = own[np.linspace(0, len(own) - 1, min(count, len(own))).round().astype(int)]
        yield f"{name} ({len(own):,})", [_jpeg(split, row) for row in shown]


def _jpeg(split: Split, row: int) -> str:
    picture(split.images, row).save(content := io.BytesIO(), "jpeg", quality=95, subsampling=0)
    return base64.b64encode(content.getvalue()).decode()
