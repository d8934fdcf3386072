"""One name for each class, however it was typed."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import lru_cache

from fedltf_core.errors import DataError

_FILES = " The files: "


@lru_cache(maxsize=1 << 16)
def clean_name(name: str) -> str:
    """Drop outer spaces and compose accents. Bytes that are not text become escapes."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode()).strip()


def name_key(name: str) -> str:
    """Return what names have in common that differ only in case, outer spaces or Unicode form."""
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", clean_name(name)).casefold())


@lru_cache(maxsize=1 << 16)
def class_key(name: str) -> str:
    """Like `name_key`, but doubled and invisible spaces do not count either, and 1.0 is 1."""
    return _tidy(name_key(name))


class ClassKeys:
    """Gives the spellings of a class one key, but keeps the named classes apart, as A from a."""

    def __init__(self, named: Iterable[str] = (), key: Callable[[str], str] = class_key) -> None:
        self._key = key
        self._shared = {each for each, count in Counter(map(key, named)).items() if count > 1}

    def __call__(self, name: str) -> str:
        key = self._key(name)
        return f"{key}\0{clean_name(name)}" if key in self._shared else key


@dataclass(frozen=True)
class ClassList:
    """The classes in order, and a sentence for each merge of spellings."""

    names: tuple[str, ...]
    merges: tuple[str, ...]
    key: Callable[[str], str] = class_key

    def numbers(self) -> dict[str, int]:
        """Map each class's key to its number."""
        return {self.key(name): number for number, name in enumerate(self.names)}

    def counts(self, spellings: Mapping[str, int]) -> Counter[str]:
        """Add the counts of spellings up by class, in the order that they come."""
        numbers, counts = self.numbers(), Counter[str]()
        for spelling, count in spellings.items():
            counts[self.names[numbers[self.key(spelling)]]] += count
        return counts


def merge_class_names(
    trained: Mapping[str, int],
    tested: Iterable[str] = (),
    fixed: Sequence[str] | None = None,
    key: Callable[[str], str] = class_key,
) -> ClassList:
    """Make one list from the spellings in training, with their counts, and those in the test set.

    A class is called as `fixed` calls it, else by its commonest spelling.
    """
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, count in [*trained.items(), *((name, 0) for name in tested)]:
        spellings[key(name)][name] += count
    if fixed is None:
        names = {each: _usual_spelling(each, counts) for each, counts in sorted(spellings.items())}
    else:
        names = {key(name): name for name in fixed}
        if others := sorted(
            clean_name(min(spellings[each])) for each in spellings.keys() - names.keys()
        ):
            raise UnknownClassesError(
                f"The data has classes that data.classes lacks: {format_names(others)}. "
                f"Add them to it, rename each to one of {format_names(fixed, 20)}, or move those "
                "images away.",
                others,
            )
    merges = [
        f"Merged {', '.join(map(_shown, sorted(counts)))} into the class {names[each]!r}."
        for each, counts in sorted(spellings.items())
        if set(counts) != {names[each]}
    ]
    return ClassList(tuple(names.values()), tuple(merges), key)


def misspelt_class(name: str, classes: Iterable[str]) -> str | None:
    """Return the class that a name is probably a slip for, as `elefant` is for `elephant`.

    A number, a letter or a prefix tells real classes apart: grade 1, type b, abnormal.
    """

    def marks(text: str) -> list[str]:
        return re.findall(r"\d+|(?<![a-z])[a-z](?![a-z])", text)

    key = class_key(name)
    keys = {
        other: each
        for each in classes
        if marks(other := class_key(each)) == marks(key)
        and not (other.endswith(key) or key.endswith(other))
    }
    return next((keys[each] for each in get_close_matches(key, keys, 1, 0.8)), None)


def _usual_spelling(key: str, counts: Counter[str]) -> str:
    """Take the commonest, but one with stray spaces or a needless .0 only if there is no other."""
    return clean_name(min(counts, key=lambda n: (name_key(n) != key, -counts[n], clean_name(n))))


def _tidy(name: str) -> str:
    visible = "".join(each for each in name if unicodedata.category(each) != "Cf")
    # NumPy writes 1 as 1.000000000000000000e+00.
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]0\d", visible) and float(visible).is_integer():
        return str(int(float(visible)))
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", " ".join(visible.split()))


class UnknownClassesError(DataError):
    """The data has classes, `names`, that a fixed list lacks."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """List names, but not so many that the message is lost."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def _shown(name: str) -> str:
    # Two Unicode forms of one name look the same unless one is spelt out.
    return repr(name) if unicodedata.is_normalized("NFC", name) else ascii(name)


def changes_between(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Name the keys that were changed, removed or added."""
    kinds = {
        "changed": [key for key in before if key in now and before[key] != now[key]],
        "removed": [key for key in before if key not in now],
        "added": [key for key in now if key not in before],
    }
    return "; ".join(f"{kind}: {format_names(keys, 5)}" for kind, keys in kinds.items() if keys)


def naming_files(warning: str, files: str) -> str:
    """End a warning with the images that it is about. A run's report shows it without them."""
    return f"{warning}{_FILES}{files}."


def without_files(warning: str) -> str:
    return warning.partition(_FILES)[0]
