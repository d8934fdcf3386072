"""Patterns that might take the labels from images' paths."""

from collections import Counter
from collections.abc import Iterator, Sequence

from fedltf_core.data.user_data.listing import taken_from

_PATTERNS = (
    r"([^/]+)/[^/]+$",  # The image's own folder.
    r"^([^/]+)/",  # The top folder.
    r"^[^/]+/([^/]+)/",
    r"([^/]*?[^\W\d_])[\W_]*\d+\W*\.\w+$",  # cat.12.jpg, great_dane_7.jpg, dog (3).jpg
    r"(?:^|/)([^\W_]+)[ ._-][^/]*\.\w+$",  # The name's first word.
    r"[ ._-]([^\W_]+)\.\w+$",  # Its last.
)
_FEW_CLASSES, _SAMPLED_PATHS = 4, 20_000


def label_patterns(paths: Sequence[str]) -> Iterator[str]:
    """Yield those that give most of the images one of several labels, which recur."""
    sample = paths[:: max(1, len(paths) // _SAMPLED_PATHS)]
    for pattern in _PATTERNS:
        labels = Counter(filter(None, (taken_from(path, pattern) for path in sample)))
        recur = 1 < len(labels) <= max(labels.total() / 5, _FEW_CLASSES)
        if recur and labels.total() >= len(sample) / 2:
            yield pattern
