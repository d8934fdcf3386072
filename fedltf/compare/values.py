"""The comma lists of a sweep."""

import os
import re

from fedltf_core.errors import SettingsError
from fedltf_core.settings.resolve import PATH_KEYS

_LIST_KEYS = ("data.classes", "aggregator.phases", "noise.map")
_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|(\[[^]]*\])|([^,]*?))\s*(?:,|\Z)""")


def split_values(key: str, text: str) -> list[str]:
    """Split at commas outside quotes and brackets. A key that takes a list sweeps `[a,b],[c]`."""
    is_one_list = key in _LIST_KEYS and not text.startswith("[")
    if is_one_list or (key in PATH_KEYS and os.path.lexists(os.path.expanduser(text))):
        return [text]
    values = ["".join(m.groups("")) for m in _ITEM.finditer(text) if m.start() < len(text)]
    if not values or not all(values) or text.rstrip().endswith(","):
        raise SettingsError(f"{key}={text} has an empty value. Write a,b with no space.")
    return list(dict.fromkeys(values))


def same_value(first: str, second: str) -> bool:
    try:
        return first == second or float(first) == float(second)
    except ValueError:
        return False
