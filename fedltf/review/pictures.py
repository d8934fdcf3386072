"""Draw a run's images for a browser. They go through the decoder, so no file is served as it is."""

import base64
import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from fedltf.review.results import Results
from fedltf.saved_model.output import write_out
from fedltf_core.arrays import Pixels
from fedltf_core.data.dataset import NO_LABEL, Dataset, Labels, Rows, Split
from fedltf_core.data.shares import Share
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.cache import FileInfo
from fedltf_core.errors import DataError
from fedltf_core.images.decoding import preview
from fedltf_core.storage.files import PRIVATE
from fedltf_core.storage.page import Section, page_text

SIDES = {"small": 320, "large": 1600, "full": 2**20}
_LOSSLESS_UP_TO = 256  # JPEG's blocks would show once a tiny image is enlarged.
_PER_CLASS, _MOST_IMAGES = 8, 2000


class Pictures:
    """A run's images, drawn for a browser.

    Finds an image by its row, and never by a name that a request holds.
    """

    def __init__(self, results: Results) -> None:
        self._images, self._cache = results.predictions, results.cache
        self._public_rows: dict[str, int] = {}
        if not results.data.is_user_data:
            self._public = load_dataset(results.data).train
            assert self._public.paths is not None
            self._public_rows = {path: row for row, path in enumerate(self._public.paths)}

    def encoded(self, row: int, side: int) -> tuple[bytes, str]:
        """Return the image, at most `side` pixels long, and its media type."""
        image = self._decoded(row, side)
        image.thumbnail((side, side))
        image.info.clear()  # None of the file's metadata goes with it.
        kind = "png" if max(image.size) <= _LOSSLESS_UP_TO or side == SIDES["full"] else "jpeg"
        image.save(content := io.BytesIO(), kind, quality=92, compress_level=1)
        return content.getvalue(), f"image/{kind}"

    def _decoded(self, row: int, side: int) -> Image.Image:
        images, preprocessing = self._images, self._images.preprocessing
        file, digest = images.files[row], images.digests[row]
        if not file and images.paths[row] in self._public_rows:
            return picture(self._public.images, self._public_rows[images.paths[row]])
        # A decision is about this content, so whatever else now has its name is not shown.
        info = self._cache.inspect([file])[file]
        if isinstance(info, FileInfo) and info.digest == digest:
            return preview(file, preprocessing, side)
        if self._cache.lookup([digest], preprocessing):
            return picture(self._cache.pixels([(digest, file)], preprocessing), 0)
        raise DataError("This image has been moved or changed since the run. Skip it.")


def picture(pixels: Pixels, row: int) -> Image.Image:
    channels = pixels[np.array([row])][0]
    values = channels[0] if len(channels) == 1 else channels.transpose(1, 2, 0)
    return Image.fromarray(values).convert("RGB")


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
