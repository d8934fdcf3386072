"""What settings are made of: base classes and value types, and nested dictionaries before that."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from fedltf_core.names import clean_name

_NAME = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*))\s*(?:,|$)""")
Tree = dict[str, Any]


def split_names(value: object) -> object:
    """Read `a,b` or `[a, b]`. A name that holds a comma goes in quotes."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = [name for groups in _NAME.findall(text) if (name := clean_name("".join(groups)))]
    if not names or len(set(names)) < len(names):
        raise ValueError("Give different names, with commas between them")
    return names


def joined_names(names: Iterable[str]) -> str:
    """Undo `split_names`."""
    return ",".join(f'"{name}"' if re.search(r"^['\[]|,", name) else name for name in names)


Fraction = Annotated[float, Field(ge=0, le=1)]

Positive = Annotated[float, Field(gt=0)]

NonNegative = Annotated[float, Field(ge=0)]

Count = Annotated[int, Field(ge=1)]

Names = Annotated[tuple[str, ...] | None, BeforeValidator(split_names)]


class Block(BaseModel):
    """An immutable group of settings that refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )


class Choice(Block):
    """One option of a Hydra group. `type` is its name in the table that builds it."""

    type: str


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
