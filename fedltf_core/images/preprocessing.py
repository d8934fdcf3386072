"""How images are brought to the one shape that a network takes."""

from dataclasses import dataclass
from typing import Literal

Fit = Literal["stretch", "crop", "pad"]


@dataclass(frozen=True)
class Preprocessing:
    """How any image becomes a square of bytes.

    Attributes:
        channels: 1 for grey, or 3 for RGB.
        image_size: The square's side, in pixels.
        fit: How an oblong image is made square.
        white_level: The value that is white in an image of more than 8 bits. None means the
            full 16-bit range.
    """

    channels: int
    image_size: int
    fit: Fit = "stretch"
    white_level: int | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.image_size, self.image_size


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
