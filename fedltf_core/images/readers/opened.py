"""What a reader gives: an image whose header has been read, and whose pixels have not."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

from fedltf_core.errors import SettingsError
from fedltf_core.extras import import_extra
from fedltf_core.images.preprocessing import ImageStats, Preprocessing

MAX_PIXELS = 170_000_000  # Just under Pillow's own refusal.
TOO_LARGE = f"it has over {MAX_PIXELS:,} pixels, which is the limit"
DAMAGED = "it is empty, damaged or no image"


class NeedsPackageError(ValueError):
    """The file may be sound. The message says what to install."""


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
    """Only one of `render` and `stats` is called, and only once.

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
