"""How images are brought to the one shape that a network takes."""

from dataclasses import asdict, dataclass
from typing import Literal

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]
Pair = tuple[float, float]


@dataclass(frozen=True, repr=False)
class Preprocessing:
    """How any image becomes a square of bytes.

    Attributes:
        channels: 1 for grey, or 3 for RGB.
        image_size: The square's side, in pixels.
        fit: How an oblong image is made square.
        white_level: The value that is white in an image of more than 8 bits. None means the
            full 16-bit range.
        interpolation: The filter that resizes.
        window: The centre and the width of the values that run from black to white, in a grey
            image that is DICOM or has over 8 bits. None leaves a DICOM file its own window.
        float_range: The values that are black and white in an image of floats or signed integers.
    """

    channels: int
    image_size: int
    fit: Fit = "stretch"
    white_level: int | None = None
    interpolation: Interpolation = "bilinear"
    window: Pair | None = None
    float_range: Pair | None = None

    def __repr__(self) -> str:
        # A hash of this is stored with every stage 1, so it must not change for those.
        shown = (f"{k}={v!r}" for k, v in self.as_dict().items() if k != "interpolation")
        return f"Preprocessing({', '.join(shown)})"

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size

    def as_dict(self) -> dict[str, object]:
        """Describe it for a file. What format version 1 lacks is left out unless it is used."""
        unused = {"interpolation": "bilinear", "window": None, "float_range": None}
        return dict(item for item in asdict(self).items() if item not in unused.items())


@dataclass(frozen=True)
class ImageStats:
    """What decides a data set's preprocessing.

    Attributes:
        longer_side: In pixels.
        peak: The highest value in an image of unsigned integers over 8 bits, and 0 in any other.
        float_range: The lowest and the highest value in an image of floats or signed integers.
        takes_window: Whether a window would apply to it.
    """

    longer_side: int
    colour: bool
    peak: int
    float_range: Pair | None = None
    takes_window: bool = False
