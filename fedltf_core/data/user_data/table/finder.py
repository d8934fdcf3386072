"""Find the image file that a table's cell means."""

import glob
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from urllib.parse import unquote

from fedltf_core.data.user_data.contents import Contents, pattern_for
from fedltf_core.data.user_data.listing import splits_named_in
from fedltf_core.images.formats import format_by_suffix
from fedltf_core.names import format_names, name_key

# A URL, or one of Label Studio's addresses. Only its last parts are used; nothing is fetched.
_ADDRESS = re.compile(r"([a-z][a-z0-9+.-]+://|/?data/(upload|local-files)/)", re.IGNORECASE)
_LOCAL_FILE = re.compile(r"[?&]d=([^&#]*)")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_FEW = 6
_WHOLE_NUMBER = re.compile(r"0*(\d+)(\.0+)?")


class Index:
    """Paths by key. Most keys have one, and a list for each would slow the garbage collector."""

    def __init__(self, pairs: Iterable[tuple[str, str]] = ()) -> None:
        self._first: dict[str, str] = {}
        self._others: dict[str, list[str]] = {}
        for key, path in pairs:
            if key in self._first:
                self._others.setdefault(key, []).append(path)
            else:
                self._first[key] = path

    def get(self, key: str) -> list[str]:
        return [self._first[key], *self._others.get(key, ())] if key in self._first else []


class FileFinder:
    """The finder of the file that a cell means.

    Gives paths from the root, in POSIX form. It lists the whole folder once, if it has to.
    """

    def __init__(self, contents: Contents) -> None:
        self._root, self._contents = contents.root.as_posix(), contents
        self._names_in = cache(self._list)

    def files_for(self, written: str, folder: str = "") -> list[str]:
        path = self.at_path(written, folder)
        return [path] if path else self.by_name(written)

    def at_path(self, written: str, folder: str = "") -> str | None:
        """Take a cell as a path from the root or from `folder`, perhaps typed on another system."""
        found = self._at_path(written)
        if found is None and folder:
            return self._at_path(posixpath.join(folder, written.strip()))
        return found

    def by_name(self, written: str) -> list[str]:
        """Return the images that an id, a bare name, an address or another machine's path fits."""
        text = written.strip().replace("\\", "/")
        if not text or self._lies_outside(text):
            return []
        if is_address := bool(_ADDRESS.match(text)):
            local = _LOCAL_FILE.search(text)
            text = unquote(local[1] if local else re.split("[?#]", text)[0])
        parts = name_key(text).split("/")
        by_ending, by_path = self._indexes
        found = by_ending.get("/".join(part for part in parts if part not in ("", ".")))
        for start in range(1, len(parts)):
            found = found or by_path.get("/".join(parts[start:]))
        if not found and is_address:
            found = by_ending.get(parts[-1]) or self._uploads.get(_UPLOAD_PREFIX.sub("", parts[-1]))
        if not found and (number := _WHOLE_NUMBER.fullmatch(text)):  # A spreadsheet drops zeros.
            found = self._numbers.get(number[1])
        return found

    def in_folder(self, written: str) -> list[list[str]]:
        """Return the images of each folder that a cell fits, perhaps from another machine."""
        by_ending, inside = self._folders
        whole, *shorter = _endings(
            name_key(written).replace("\\", "/").removeprefix("./").strip("/")
        )
        found = by_ending.get(whole)
        for end in shorter:
            found = found or [each for each in by_ending.get(end) if name_key(each) == end]
        return [inside[each] for each in found]

    def why_not(self, written: str, fitting: list[str]) -> str:
        """Say why a cell has no file, given the files that fit it."""
        if not written:
            return "the path is blank"
        if fitting:
            return f"several files fit: {format_names(sorted(fitting), 3)}"
        if _ADDRESS.match(written):
            return f"no such file in {self._root}, and an address is never fetched"
        if self._from_root(written):
            return f"no such file in {self._root}"
        return f"the file is outside data.path, {self._root}"

    def _at_path(self, written: str) -> str | None:
        for spelling in dict.fromkeys((written, written.strip())):
            path = self._from_root(spelling)
            if path and os.path.isfile(posixpath.join(self._root, path)):
                return path
        found = ""
        for part in (path or "..").split("/"):
            matches = self._names_in(found).get(name_key(part))
            if len(matches) != 1 and part not in matches:
                return None
            found = posixpath.join(found, part if part in matches else matches[0])
        return found if os.path.isfile(posixpath.join(self._root, found)) else None

    def _from_root(self, written: str) -> str | None:
        path = posixpath.normpath(written.replace("\\", "/"))
        if path.startswith("../"):  # It may lead back in.
            path = posixpath.normpath(posixpath.join(self._root, path))
        if os.path.isabs(path) and "\0" not in path:
            if not path.startswith(f"{self._root}/"):  # The root has had its links resolved.
                folder, name = posixpath.split(path)
                path = (Path(os.path.realpath(folder)) / name).as_posix()
            path = path.removeprefix(f"{self._root.rstrip('/')}/")
        return None if os.path.isabs(path) or path.partition("/")[0] == ".." else path

    def _lies_outside(self, text: str) -> bool:
        """A file that is really elsewhere must not be taken for one of the same name in here."""
        return not self._from_root(text) and os.path.isfile(posixpath.join(self._root, text))

    def _list(self, folder: str) -> Index:
        try:
            names = os.listdir(posixpath.join(self._root, folder))
        except OSError:
            return Index()
        return Index((name_key(name), name) for name in names)

    @cached_property
    def _images(self) -> list[str]:
        """With those that are excluded, whose rows must not seem to lack their files."""
        return [image for image in self._contents.every_image if image not in self._contents.masks]

    @cached_property
    def _folders(self) -> tuple[Index, dict[str, list[str]]]:
        """The folders by the last parts of their paths, and the images at any depth in each."""
        inside = defaultdict(list)
        for image in self._images:
            for cut in re.finditer("/", image):
                inside[image[: cut.start()]].append(image)
        return Index((end, each) for each in inside for end in _endings(name_key(each))), inside

    @cached_property
    def _indexes(self) -> tuple[Index, Index]:
        """The images by the last parts of their paths and by whole path, with or without suffix."""
        spellings = [(s, path) for path in self._images for s in {name_key(path), _stem(path)}]
        endings = ((end, path) for spelling, path in spellings for end in _endings(spelling))
        return Index(endings), Index(spellings)

    @cached_property
    def _uploads(self) -> Index:
        """The images by the names that Label Studio gives them when they are uploaded."""
        names = ((name_key(posixpath.basename(path)), path) for path in self._images)
        return Index((re.sub(r"[^-\w.]", "", n.replace(" ", "_")), path) for n, path in names)

    @cached_property
    def _numbers(self) -> Index:
        stems = ((_WHOLE_NUMBER.fullmatch(posixpath.basename(_stem(p))), p) for p in self._images)
        return Index((number[1], path) for number, path in stems if number)


def narrow(fitting: list[str], *, split: str, site: str) -> list[str]:
    """Of several files, prefer those in a folder of the row's split and of its site."""
    if len(fitting) < 2:
        return fitting
    splits = {path: splits_named_in(path.split("/")[:-1]) for path in fitting}
    if all(splits.values()):  # Else train_outlines/ would win over images/.
        fitting = [path for path in fitting if split in splits[path]] or fitting
    return [path for path in fitting if name_key(site) in name_key(path).split("/")[:-1]] or fitting


def ways_to_tell_apart(rivals: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return lists of patterns, each of which might leave at most one of every set of files."""
    kinds = set()
    for paths in rivals:
        shared = posixpath.commonpath(paths)
        for path in paths:
            own, is_below, _ = path[len(shared) :].lstrip("/").partition("/")
            kind = f"{glob.escape(own)}/*" if is_below else f"*{posixpath.splitext(own)[1]}"
            kinds.add(posixpath.join(glob.escape(shared), kind))
    ways = [sorted(kinds - {kept}) for kept in sorted(kinds)] if len(kinds) <= _FEW else []
    return ways + [[pattern_for(path) for paths in rivals for path in paths]] * (
        len(rivals) <= _FEW
    )


def _endings(path: str) -> list[str]:
    return [path[cut.end() :] for cut in re.finditer("^|/", path)]


def _stem(path: str) -> str:
    return name_key(posixpath.splitext(path)[0] if format_by_suffix(path) else path)
