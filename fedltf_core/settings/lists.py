"""A list of names in one override."""

import re

from fedltf_core.names import name_key, tidy

_NAME = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*))\s*(?:,|$)""")


def split_names(value: object) -> object:
    """Read `a,b` or `[a, b]`. A name that holds a comma goes in quotes."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = [name for groups in _NAME.findall(text) if (name := tidy("".join(groups)))]
    if not names or len(set(map(name_key, names))) < len(names):
        raise ValueError("Give different names, with commas between them")
    return names
