"""Tell segmentation masks from the scans that they outline."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from fedltf_core.images.decoding import UnreadableImageError, decode
from fedltf_core.images.preprocessing import Preprocessing

_KIND = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?|trimaps?"
_ENDING = re.compile(rf"[ _.-]({_KIND})([ _-]?\d+)?$")
MASK_FOLDER = re.compile(rf"(.*[ _-])?({_KIND})")
_SCAN_FOLDER = re.compile(r"images?|imgs?|scans?|originals?|raw|photos?")
_GLIMPSE = Preprocessing(1, 48, interpolation="nearest")
_FEW_TONES, _RINGING, _SAMPLED_PAIRS, _FEW_TWINS = 8, 24, 32, 8


def masks_among(root: Path, paths: Sequence[str]) -> set[str]:
    """Pick the files that are masks by their names, or by their pixels."""
    named = _named_as_masks(paths)
    return named | _outlines(root, [path for path in paths if path not in named])


def outline_folders(root: Path, paths: Sequence[str]) -> list[str]:
    """Name the folders whose files are flat, and have the stems of photographs in others."""
    by_stem, by_folder = defaultdict(list), defaultdict(list)
    for path in paths:
        folder, name = posixpath.split(path)
        by_stem[stem := posixpath.splitext(name)[0]].append(path)
        by_folder[posixpath.basename(folder)].append((path, stem))

    def are_outlines(files: list[tuple[str, str]]) -> bool:
        twins = {
            root / path: [root / each for each in by_stem[stem][:_FEW_TWINS] if each != path]
            for path, stem in files[:: max(1, len(files) // _SAMPLED_PAIRS)]
        }
        # A mask packs far better than its photograph, so ordinary files need not be opened.
        return all(
            2 * _size(file) < max(map(_size, others), default=0) for file, others in twins.items()
        ) and all(
            _is_flat(file) and False in map(_is_flat, others) for file, others in twins.items()
        )

    return sorted(name for name, files in by_folder.items() if name and are_outlines(files))


def _size(file: Path) -> int:
    return file.stat().st_size if os.path.isfile(file) else 0


def _named_as_masks(paths: Sequence[str]) -> set[str]:
    """Pick the files that are named as masks, and have their scan beside or above them.

    A class may be called `mask`, so a file of the same name in another class does not count.
    """
    scans, named = set(), {}
    for path in paths:
        folder, name = posixpath.split(path.casefold())
        stem, (above, own) = posixpath.splitext(name)[0], posixpath.split(folder)
        base = _ENDING.sub("", stem)
        if MASK_FOLDER.fullmatch(own):
            named[path] = {(above, base), *([(folder, base)] if base != stem else [])}
        elif base != stem:
            named[path] = {(folder, base)}
        if base == stem:
            scans.add((folder, stem))
            if _SCAN_FOLDER.fullmatch(own):
                scans.add((above, stem))
    return {path for path, places in named.items() if places & scans}


def _outlines(root: Path, paths: Sequence[str]) -> set[str]:
    """Pick the black-and-white files that differ from a photograph's name only in the suffix."""
    suffixes, stems = defaultdict(list), defaultdict(list)
    for stem, suffix in map(posixpath.splitext, paths):
        if not suffix[1:].isdigit():  # Else it is the end of a DICOM file's id.
            suffixes[stem].append(suffix)
    for stem in sorted(stem for stem, own in suffixes.items() if own[1:]):
        stems[tuple(sorted(suffixes[stem]))].append(stem)

    @cache
    def masks_of(stem: str) -> tuple[str, ...]:
        flat = {suffix: _is_flat(root / (stem + suffix)) for suffix in sorted(suffixes[stem])}
        return tuple(each for each in flat if flat[each] and False in flat.values())

    masks = set()
    for alike in stems.values():
        # If a sample all have the same file as their mask, the rest need not be decoded.
        usual, *others = set(map(masks_of, alike[:: max(1, len(alike) // _SAMPLED_PAIRS)]))
        for stem in alike:
            masks |= {stem + suffix for suffix in (masks_of(stem) if others else usual)}
    return masks


def _is_flat(file: Path) -> bool | None:
    """Say whether an image has only a few tones. JPEG blurs them, so near black or white counts."""
    try:
        pixels = decode(file, _GLIMPSE)
    except UnreadableImageError:
        return None
    between = (pixels > _RINGING) & (pixels < 255 - _RINGING)
    return bool(len(np.unique(pixels)) <= _FEW_TONES or between.mean() < 0.01)
