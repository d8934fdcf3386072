"""Draw a run's images for a browser. They go through the decoder, so no file is served as it is."""

import io

import numpy as np
from PIL import Image

from fedltf.review.results import Results
from fedltf_core.data.sources import load_dataset
from fedltf_core.data.user_data.cache import FileInfo
from fedltf_core.errors import DataError
from fedltf_core.images.decoding import preview
from fedltf_core.pixels import Pixels

SIDES = {"small": 320, "large": 1600, "full": 2**20}
_LOSSLESS_UP_TO = 256  # JPEG's blocks would show once a tiny image is enlarged.


class Pictures:
    """Finds an image by its row, and never by a name that a request holds."""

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
