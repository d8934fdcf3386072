"""Tell segmentation masks from the scans that they outline."""

import posixpath
import re
from collections.abc import Sequence

_KIND = r"masks?|segs?|segmentations?|gt|ground[ _-]?truths?"
_ENDING = re.compile(rf"[ _.-]({_KIND})([ _-]?\d+)?$")
_MASK_FOLDER = re.compile(rf"(.*[ _-])?({_KIND})")
_SCAN_FOLDER = re.compile(r"images?|imgs?|scans?|originals?|raw|photos?")


def masks_among(paths: Sequence[str]) -> set[str]:
    """Pick the files that are named as masks, and have their scan beside or above them.

    A class may be called `mask`, so a file of the same name in another class does not count.
    """
    scans, named = set(), {}
    for path in paths:
        folder, name = posixpath.split(path.casefold())
        stem, (above, own) = posixpath.splitext(name)[0], posixpath.split(folder)
        base = _ENDING.sub("", stem)
        if _MASK_FOLDER.fullmatch(own):
            named[path] = {(above, base), *([(folder, base)] if base != stem else [])}
        elif base != stem:
            named[path] = {(folder, base)}
        if base == stem:
            scans.add((folder, stem))
            if _SCAN_FOLDER.fullmatch(own):
                scans.add((above, stem))
    return {path for path, places in named.items() if places & scans}
