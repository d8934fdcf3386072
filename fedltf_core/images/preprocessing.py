"""How images are brought to the one shape that a network takes."""

from dataclasses import asdict, dataclass, field
from typing import Literal

Fit = Literal["stretch", "crop", "pad"]
Interpolation = Literal["bilinear", "bicubic"]


@dataclass(frozen=True)
class Preprocessing:
    """How any image becomes a square of bytes.

    Attributes:
        channels: 1 for grey, or 3 for RGB.
        image_size: The square's side, in pixels.
        fit: How an oblong image is made square.
        white_level: The value that is white in an image of more than 8 bits. None means the
            full 16-bit range.
        interpolation: The filter that resizes.
    """

    channels: int
    image_size: int
    fit: Fit = "stretch"
    white_level: int | None = None
    # Not in the repr, whose hash is stored with every stage 1.
    interpolation: Interpolation = field(default="bilinear", repr=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size

    def as_dict(self) -> dict[str, object]:
        """Describe it for a file. Bilinear is left out, as in format version 1."""
        return {key: value for key, value in asdict(self).items() if value != "bilinear"}


@dataclass(frozen=True)
class ImageStats:
    """What decides a data set's preprocessing.

    Attributes:
        longer_side: In pixels.
        peak: The highest value in an image of more than 8 bits, and 0 in any other.
    """

    longer_side: int
    colour: bool
    peak: int
