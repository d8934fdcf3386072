"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError
from fedltf_core.names import format_names
from fedltf_core.tables import coco, label_studio
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import (
    Hints,
    NoTableError,
    Table,
    as_cell,
    from_records,
    from_rows,
)

_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{"])')
_NOT_SPACE = re.compile(r"\S")


def recognises(source: Source) -> bool:
    is_named = {".json", ".jsonl"} & set(source.file.suffixes) and "{" in source.text
    return bool(is_named or _START.match(source.text))


def read(source: Source, hints: Hints) -> Table:
    file = source.file
    try:
        values = list(_values(source.text))
        records = values if values[1:] else _records(file, values[0], hints)
        if all(isinstance(each, list) for each in records):
            rows = ((n, list(map(as_cell, each))) for n, each in enumerate(records, start=1))
            return replace(from_rows(file, None, rows), notes=source.notes)
        if not all(isinstance(each, dict) for each in records):
            raise _no_records(file)
        if label_studio.recognises(records):
            records = label_studio.records_of(file, records)
        flat = [dict(_flatten(each)) for each in records]
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not valid JSON ({error}). Export it again.") from error
    return replace(from_records(file, flat), notes=source.notes)


def _values(text: str) -> Iterator[Any]:
    """Yield the one value of JSON, or the many of JSON Lines."""
    decoder, end = json.JSONDecoder(), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _records(file: Path, value: Any, hints: Hints) -> list[Any]:
    """Find the list of rows in a file's one value."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if coco.recognises(value):
        return coco.records_of(file, value)
    parts = list(value.values())
    if any(map(hints.names_image, map(str, list(value)[:100]))):  # {path: label}
        return [
            {"path": path, **(each if isinstance(each, dict) else {"label": each})}
            for path, each in value.items()
        ]
    firsts = [each[0] for each in parts if isinstance(each, list) and each]
    of_images = sum(isinstance(x, str) and hints.names_image(x) for x in firsts) == len(parts) > 1
    if of_images and all(len(set(map(str, each))) == len(each) for each in parts):  # {key: paths}
        # The keys may be splits, so their column is not called `label`.
        return [{"path": path, "key": key} for key in value for path in value[key]]
    if parts[1:] and all(isinstance(p, dict) and p.keys() == parts[0].keys() for p in parts):
        return [{name: value[name][row] for name in value} for row in parts[0]]  # By pandas.
    lists = [name for name, each in value.items() if isinstance(each, list) and each]
    nested = [name for name in lists if isinstance(value[name][0], list | dict)]
    if len(nested) > 1:
        raise NoTableError(
            f"{file} holds several lists of rows: {format_names(nested)}. Join them into one, "
            "with each image's path and label."
        )
    if nested and not label_studio.recognises([value]):
        return list(value[nested[0]])
    if parts and len(lists) == len(parts) and len({len(each) for each in parts}) == 1:
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict) and "choices" in value:  # As Label Studio writes several.
            yield prefix + key, as_cell(value["choices"])
        elif isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, as_cell(value)


def _no_records(file: Path) -> NoTableError:
    return NoTableError(
        f"{file} holds no list of rows. Write an object for each image, such as "
        '{"path": "1.jpg", "label": "cat"}.'
    )
