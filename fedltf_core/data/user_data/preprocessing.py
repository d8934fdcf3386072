"""Choose one preprocessing for all sites from what their images are like."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from fedltf_core.images.preprocessing import ImageStats, Preprocessing
from fedltf_core.settings.schema import SMALLEST_IMAGE, DataSettings

LARGEST_DEFAULT_IMAGE = 224
_USUAL_BITS = (8, 10, 12, 14, 16, 32)


def combined_stats(stats: Sequence[ImageStats]) -> ImageStats:
    """Sum up many images: the median size, colour if any has it, and the deepest range."""
    return ImageStats(
        median_low([each.longer_side for each in stats] or [0]),
        any(each.colour for each in stats),
        _white_level_for(max((each.peak for each in stats), default=0)),
    )


def choose_preprocessing(settings: DataSettings, stats: ImageStats) -> Preprocessing:
    """Take what the settings fix, and the rest from the summary of all images."""
    size = max(SMALLEST_IMAGE, min(LARGEST_DEFAULT_IMAGE, stats.longer_side))
    return Preprocessing(
        channels=settings.channels or (3 if stats.colour else 1),
        image_size=settings.image_size or size,
        fit=settings.fit,
        white_level=settings.white_level or stats.peak or None,
        interpolation=settings.interpolation,
    )


def median_white_level(stats: Sequence[ImageStats]) -> int:
    """Return the white level that would suit the median deep image; 0 if there is none."""
    return _white_level_for(median_low([each.peak for each in stats if each.peak] or [0]))


def depth_warnings(white_levels: Mapping[str, int], preprocessing: Preprocessing) -> list[str]:
    """Warn of sites where most deep images will be dark, or clipped."""
    white = preprocessing.white_level or 0
    return [
        f"Most deep images of {site or 'the data'} use {usual.bit_length()} bits, but {white} is "
        f"white for all, so they come out {'dark' if usual < white else 'clipped'}. "
        "Save all images with one depth, or set data.white_level."
        for site, usual in white_levels.items()
        if usual and white and not 1 / 8 <= usual / white <= 4
    ]


def _white_level_for(peak: int) -> int:
    return next(2**bits - 1 for bits in _USUAL_BITS if peak < 2**bits) if peak else 0
