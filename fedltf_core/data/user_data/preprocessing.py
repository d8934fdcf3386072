"""Choose one preprocessing for all sites from what their images are like."""

from collections.abc import Mapping, Sequence
from math import ceil, floor, log10
from statistics import median_low

import numpy as np

from fedltf_core.arrays import Pixels
from fedltf_core.images.preprocessing import ImageStats, Pair, Preprocessing
from fedltf_core.images.readers.deep import OVERSHOOT
from fedltf_core.images.readers.opened import FULL_16_BIT, white_level_for
from fedltf_core.settings.groups import SMALLEST_IMAGE, DataSettings

LARGEST_DEFAULT_IMAGE = 224
_USUAL_RANGES = ((0, 1), (-1, 1), *((0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)))
_SAMPLED_IMAGES = 64
_NEARLY = 3  # In levels of 0 to 255.


def combined_stats(stats: Sequence[ImageStats]) -> ImageStats:
    """Sum up many images: the median size, colour if any has it, and the widest ranges."""
    return ImageStats(
        median_low([each.longer_side for each in stats] or [0]),
        any(each.colour for each in stats),
        white_level_for(max((each.peak for each in stats), default=0)),
        _range_for([each.float_range for each in stats if each.float_range]),
    )


def choose_preprocessing(settings: DataSettings, stats: ImageStats) -> Preprocessing:
    """Take what the settings fix, and the rest from the summary of all images."""
    if settings.file_by_file:
        stats = ImageStats(0, False, 0)
    size = max(SMALLEST_IMAGE, min(LARGEST_DEFAULT_IMAGE, stats.longer_side))
    float_range = stats.float_range
    if settings.range_is_fixed:
        float_range = None
    elif float_range and settings.white_level:
        float_range = 0.0, float(settings.white_level)
    return Preprocessing(
        channels=settings.channels or (3 if stats.colour else 1),
        image_size=settings.image_size or size,
        fit=settings.fit,
        white_level=settings.white_level or stats.peak or None,
        interpolation=settings.interpolation,
        window=settings.window,
        float_range=settings.float_range or float_range,
    )


def median_white_level(stats: Sequence[ImageStats]) -> int:
    """Return the white level that would suit the median deep image; 0 if there is none."""
    return white_level_for(median_low([each.peak for each in stats if each.peak] or [0]))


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


def unnamed_depth_warnings(settings: DataSettings, stats: ImageStats) -> list[str]:
    """Warn of deep images that come out dark, because a private run does not measure them."""
    is_named = settings.white_level or settings.window
    if not settings.file_by_file or is_named or not 0 < stats.peak < FULL_16_BIT:
        return []
    return [
        f"Some images use {stats.peak.bit_length()} of their 16 bits, and a private run takes all "
        f"16 for white unless it is told otherwise. Add data.white_level={stats.peak}."
    ]


def contrast_warnings(
    images: Pixels, stats: Sequence[ImageStats], preprocessing: Preprocessing
) -> list[str]:
    """Warn of a window that applies to nothing, and of a window or a range that hides the images.

    Args:
        images: As they were decoded.
        stats: Those of the same images.
        preprocessing: What they were decoded with.
    """
    window, ends = preprocessing.window, preprocessing.float_range
    windowed = [row for row, each in enumerate(stats) if window and each.takes_window]
    ranged = [
        row
        for row, each in enumerate(stats)
        if each.float_range and not (window and each.takes_window)
    ]
    warnings = []
    if window and stats and not windowed:
        warnings.append(
            "data.window changes nothing: no image is grey and either DICOM or of over 8 bits."
        )
    if window and _mostly_blank(images, windowed):
        warnings.append(
            f"Most images come out nearly blank in data.window={window[0]:g},{window[1]:g}. "
            "Give the centre and then the width, in the images' own units."
        )
    if ends and _mostly_blank(images, ranged):
        warnings.append(
            "Most images of floats or signed integers come out nearly blank, since their range is "
            f"taken to be {ends[0]:g} to {ends[1]:g}. A few far values are enough to do that. "
            "Name the range with data.float_range=BLACK,WHITE."
        )
    return warnings


def _mostly_blank(images: Pixels, rows: Sequence[int]) -> bool:
    """Say whether most of a sample are flat, or hold next to nothing but black and white."""
    sample, blank = rows[:: max(1, len(rows) // _SAMPLED_IMAGES)], 0
    for row in sample:
        pixels = images[np.array([row])]
        between = (pixels > _NEARLY) & (pixels < 255 - _NEARLY)
        blank += bool(np.ptp(pixels) <= _NEARLY or between.mean() < 0.02)
    return blank > len(sample) / 2


def _range_for(ranges: Sequence[Pair]) -> Pair | None:
    """Round the range of all values outward, so that a site tells no pixel's value.

    All images share the range, so that equal values are equally bright.
    """
    if not ranges:
        return None
    low, high = min(each[0] for each in ranges), max(each[1] for each in ranges)
    for black, white in _USUAL_RANGES:
        width = white - black
        holds = low >= black - OVERSHOOT * width and high <= white + OVERSHOOT * width
        if holds and high - low >= width / 2:
            return float(black), float(white)
    if high == low:
        return min(0.0, low), max(1.0, high)
    digits = 1 - floor(log10(high - low))  # Two of the width.
    ends = floor(round(low * 10.0**digits, 6)), ceil(round(high * 10.0**digits, 6))
    return float(f"{ends[0]}e{-digits}"), float(f"{ends[1]}e{-digits}")
