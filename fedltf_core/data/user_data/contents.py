"""What a folder holds: its images and its tables, without masks and what `data.exclude` names."""

import fnmatch
import glob
import posixpath
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from fedltf_core.data.dataset import Problem
from fedltf_core.data.user_data.listing import Listing
from fedltf_core.data.user_data.masks import masks_among
from fedltf_core.errors import Reading
from fedltf_core.images.files import files_under, meant_as_image
from fedltf_core.names import clean_name
from fedltf_core.settings.blocks import joined_names
from fedltf_core.settings.groups import DataSettings
from fedltf_core.tables import format_by_suffix

# Excel's lock, a competition's example of an answer, and the lists that FedLTF writes.
_NO_LABELS = re.compile(r"~\$.*|.*submission.*|(suspects|problems|reviews)\.csv", re.IGNORECASE)


class Contents:
    """Lists the folder once, when it is first asked. Paths are in POSIX form, from `root`."""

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
