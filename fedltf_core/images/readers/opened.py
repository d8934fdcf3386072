"""What a reader gives: an image whose header has been read, and whose pixels have not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedltf_core.errors import SettingsError, import_extra
from fedltf_core.images.preprocessing import ImageStats, Pair, Preprocessing

MAX_PIXELS = 170_000_000  # Just under Pillow's own refusal.
TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels, which is the limit"
DAMAGED = "it is empty, damaged or no image"
FULL_16_BIT = 65535
_USUAL_BITS = (8, 10, 12, 14, 16, 32)
_VALUES_AT_ONCE = 1 << 20


class NeedsPackageError(ValueError):
    """An image's format needs a package that is missing.

    The file may be sound. The message says what to install.
    """


def require_extra_for(format_name: str, extra: str, module: str) -> None:
    """Refuse one file for a missing extra, and not the whole run."""
    try:
        import_extra(module, extra)
    except SettingsError as error:
        raise NeedsPackageError(
            f"{format_name} needs an extra; in a clone of FedLTF, run: pip install '.[{extra}]'"
        ) from error


@dataclass(frozen=True)
class OpenImage:
    """An image whose header has been read.

    Only one of `render` and `stats` is called, and only once.

    Attributes:
        size: The width and the height that will be decoded.
        bytes_per_pixel: About the most memory that decoding takes.
        render: Gives the first frame, upright and in 8 bits.
        stats: It decodes only an image whose range of values matters.
        frames: Counts the frames or pages.
        patient: A DICOM's PatientID.
        release: Frees the pixels that the library holds on to.
    """

    size: tuple[int, int]
    bytes_per_pixel: float
    render: Callable[[Preprocessing], Image.Image]
    stats: Callable[[], ImageStats]
    frames: Callable[[], int] = lambda: 1
    patient: str = ""
    release: Callable[[], None] = lambda: None

    def __post_init__(self) -> None:
        if min(self.size) < 1:
            raise ValueError(DAMAGED)
        if self.size[0] * self.size[1] > MAX_PIXELS:
            raise ValueError(TOO_LARGE)

    @property
    def memory(self) -> int:
        return round(self.size[0] * self.size[1] * self.bytes_per_pixel)


def to_uint8(values: NDArray[Any], *, white: float, black: float = 0) -> NDArray[np.uint8]:
    """Map `black` to 0 and `white` to 255, and clip what lies beyond. NaN becomes 0."""
    scaled = np.empty(values.shape, np.uint8)
    rows = max(1, _VALUES_AT_ONCE * len(values) // values.size)
    # A narrow range that is far from 0, or a tiny one, would be lost in single precision.
    precision: Any = np.float64 if black or white < 1 else np.float32
    with np.errstate(all="ignore"):
        for top in range(0, len(values), rows):
            band = (values[top : top + rows].astype(precision) - black) * (255 / (white - black))
            scaled[top : top + rows] = np.fmax(band.round(), 0).clip(max=255)
    return scaled


def white_level_for(peak: int) -> int:
    """Return the top of the smallest usual range that holds `peak`, or 0 for 0."""
    return next(2**bits - 1 for bits in _USUAL_BITS if peak < 2**bits) if peak else 0


def window_ends(window: Pair) -> Pair:
    """Return the values that are black and white in a linear window (DICOM PS3.3, C.11.2.1.2)."""
    centre, width = window
    black = centre - width / 2
    return black, black + max(width - 1, 1e-3)  # A width of 1 is a threshold.
