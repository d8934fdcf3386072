"""What a folder holds: its images and its tables, without masks and what `data.exclude` names."""

import fnmatch
import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import Listing
from fedltf_core.errors import Reading
from fedltf_core.images.decoding import UnreadableImageError, decode
from fedltf_core.images.formats import files_under, meant_as_image
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.names import clean_name
from fedltf_core.settings.blocks import joined_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables import format_by_suffix

# Excel's lock, a competition's example of an answer, and the lists that FedLTF writes.
_NO_LABELS = re.compile(r"~\$.*|.*submission.*|(suspects|problems|reviews)\.csv", re.IGNORECASE)
_KIND = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?|trimaps?"
_ENDING = re.compile(rf"[ _.-]({_KIND})([ _-]?\d+)?$")
MASK_FOLDER = re.compile(rf"(.*[ _-])?({_KIND})")
_SCAN_FOLDER = re.compile(r"images?|imgs?|scans?|originals?|raw|photos?")
_GLIMPSE = Preprocessing(1, 48, interpolation="nearest")
_FEW_TONES, _RINGING, _SAMPLED_PAIRS, _FEW_TWINS = 8, 24, 32, 8


class Contents:
    """A folder's images and tables.

    Lists the folder once, when it is first asked. Paths are in POSIX form, from `root`.
    """

    def __init__(self, root: Path, settings: DataSettings, *, without: Path | None = None) -> None:
        """`without` is a folder or a table that is read elsewhere."""
        self.root, self._without, self._patterns = root, without, settings.exclude or ()
        inside = settings.path and root != settings.path and root.is_relative_to(settings.path)
        prefix = f"{root.relative_to(settings.path or root).as_posix()}/" if inside else ""
        self.is_excluded = _matcher(self._patterns, prefix)

    @cached_property
    def _found(self) -> dict[str, str]:
        return dict(files_under(self.root, without=self._without))

    @cached_property
    def every_image(self) -> list[str]:
        root = self.root.as_posix()
        return [
            p for p, fault in self._found.items() if not fault and meant_as_image(f"{root}/{p}")
        ]

    @cached_property
    def masks(self) -> set[str]:
        return masks_among(self.root, [p for p in self.every_image if not self.is_excluded(p)])

    @cached_property
    def images(self) -> list[str]:
        return [p for p in self.every_image if not (p in self.masks or self.is_excluded(p))]

    @cached_property
    def tables(self) -> list[Path]:
        """The shallowest come first. A file with an image's stem is about that image alone."""
        paths = [
            path
            for path in self._found.keys() - self.every_image
            if format_by_suffix(Path(path))
            and not (_NO_LABELS.fullmatch(posixpath.basename(path)) or self.is_excluded(path))
        ]
        stems = {_stem(image) for image in self.every_image} if paths else set()
        kept = sorted((p.count("/"), self.root / p) for p in paths if _stem(p) not in stems)
        return [file for _, file in kept if file != self._without and file.is_file()]

    def report(self, listing: Listing, prefix: str = "") -> None:
        """List the places that cannot be entered, and say that there are masks."""
        if self.masks:
            listing.notes.append(
                f"{len(self.masks):,} files are left out as masks, such as "
                f"{prefix}{min(self.masks)}. To train on them, list them in a table."
            )
        listing.problems += [
            Problem(prefix + path, f"skipped: {fault}")
            for path, fault in sorted(self._found.items())
            if fault and not self.is_excluded(path)
        ]

    def report_excluded(self, listing: Listing) -> None:
        for pattern in self._patterns:
            if count := sum(map(_matcher([pattern]), self._found)):
                listing.notes.append(f"data.exclude leaves out {count:,} files as {pattern}.")
            else:
                listing.warnings.append(f"No file in {self.root} fits {pattern}, in data.exclude.")


def excluding(settings: DataSettings, patterns: Iterable[str]) -> Reading:
    """Return the reading that leaves out those as well."""
    return {"data.exclude": joined_names(dict.fromkeys([*(settings.exclude or ()), *patterns]))}


def pattern_for(path: str) -> str:
    """Return the pattern that fits this path alone."""
    return glob.escape(path) if "/" in path else f"./{glob.escape(path)}"


def _matcher(patterns: Iterable[str], prefix: str = "") -> Callable[[str], bool]:
    """A pattern fits a file or a folder above it. One without a slash fits at any depth."""
    globs = []
    for pattern in (each.replace("\\", "/").rstrip("/") for each in patterns):
        bare = pattern.removeprefix("./")
        globs += [bare, bare.replace("**/", ""), *[f"*/{bare}"] * ("/" not in pattern)]
    if not globs:
        return lambda _: False
    fits = re.compile("|".join(fnmatch.translate(g + end) for g in globs for end in ("", "/*")))
    return lambda path: bool(fits.match(clean_name(prefix + path)))


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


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
