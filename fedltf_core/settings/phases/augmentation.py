"""How a phase varies the images that it trains on."""

from typing import Annotated

from pydantic import Field

from fedltf_core.settings.blocks import Block, Fraction, NonNegative
from fedltf_core.settings.phases.base import PhaseSettings, Run


class AugmentSettings(Block):
    """The random views of an image. `flip`, `jitter` and `greyscale` are probabilities."""

    min_crop_area: Annotated[float, Field(gt=0, le=1)]
    flip: Fraction
    jitter: Fraction
    jitter_strength: Fraction
    hue: Annotated[float, Field(ge=0, le=0.5)]
    greyscale: Fraction

    @property
    def is_on(self) -> bool:
        return self.min_crop_area < 1 or any((self.flip, self.jitter, self.greyscale))

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        """Do as `Phase.requirement`, for the phase that holds this block as `augment`."""
        if key in ("augment.hue", "augment.greyscale") and run.data.is_grey:
            return "colour images, such as data=cifar10"
        if key in ("augment.hue", "augment.jitter_strength") and self.jitter == 0:
            return f"{name}.augment.jitter above 0"
        return None


class AugmentedSettings(PhaseSettings):
    """A phase that may learn its labels from random views and from blends of two images.

    Attributes:
        mixup: Both parameters of the Beta distribution of the blends; 0 for no blending.
    """

    augment: AugmentSettings = AugmentSettings(
        min_crop_area=1, flip=0, jitter=0, jitter_strength=0, hue=0, greyscale=0
    )
    mixup: NonNegative = 0

    def requirement(self, key: str, name: str, run: Run) -> str | None:
        return super().requirement(key, name, run) or self.augment.requirement(key, name, run)
