"""Settings as nested dictionaries, the form that they have until they are validated."""

from collections.abc import Mapping
from typing import Any

Tree = dict[str, Any]


def assign(tree: Tree, key: str, value: object) -> None:
    """Set a dotted key in place, such as `noise.rate`."""
    *blocks, name = key.split(".")
    for block in blocks:
        tree = tree.setdefault(block, {})
    tree[name] = value


def leaves(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten a tree to its dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= leaves(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merged(under: Tree, over: Tree) -> Tree:
    """Return `over` laid over `under`, block by block. Neither is changed."""

    def value(key: str) -> object:
        both = isinstance(under.get(key), dict) and isinstance(over[key], dict)
        return merged(under[key], over[key]) if both else over[key]

    return under | {key: value(key) for key in over}
