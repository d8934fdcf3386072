"""Parquet, which may hold the images themselves, as Hugging Face's data sets do."""

import json
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedltf_core.errors import DataError, import_extra
from fedltf_core.tables.source import Source
from fedltf_core.tables.table import Hints, Table, as_cell, require_within_limits

_IMAGES_AT_ONCE = 64


def recognises(source: Source) -> bool:
    return source.signature == b"PAR1"


def read(source: Source, hints: Hints) -> Table:
    columns, images = {}, {}
    with _opened(source.file) as content:
        schema, count = content.schema_arrow, content.metadata.num_rows
        require_within_limits(source.file, rows=count, columns=len(schema))
        stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = stored.get("info", {}).get("features", {})
        for name, kind in zip(schema.names, map(str, schema.types), strict=True):
            is_pair = kind.startswith("struct") and "bytes:" in kind and "path:" in kind
            is_binary = "binary" in kind and "<" not in kind
            if is_binary and _is_text(next(filter(None, _files(source.file, name)), b"")):
                columns[name] = [
                    each.decode(errors="replace") for each in _files(source.file, name)
                ]
            elif is_binary or (is_pair and "binary" in kind):
                files = partial(_files, source.file, name)
                paths = _values(content, f"{name}.path") if is_pair else [{}] * count
                columns[name] = [as_cell((each or {}).get("path")) for each in paths]
                if any(files()):  # Else the images lie beside the table.
                    images[name] = files
                    columns[name] = [_file_name(*each) for each in enumerate(columns[name])]
            elif not name.startswith("__index_level_"):
                feature = features.get(name)
                columns[name] = [as_cell(_named(v, feature)) for v in _values(content, name)]
    rows = [(n, list(row)) for n, row in enumerate(zip(*columns.values(), strict=True), start=1)]
    return Table(list(columns), rows, images=images)


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with file.open("rb") as stream:
            yield parquet.ParquetFile(stream)
    except (arrow.ArrowException, OSError, ValueError, AttributeError, IndexError) as error:
        raise DataError(f"{file} cannot be read as Parquet ({error}). Copy it again.") from error


def _values(content: Any, column: str) -> list[Any]:
    return list(content.read(columns=[column]).column(0).to_pylist())


def _files(file: Path, column: str) -> Iterator[bytes]:
    with _opened(file) as content:
        for batch in content.iter_batches(_IMAGES_AT_ONCE, columns=[column]):
            for value in batch.column(0).to_pylist():
                yield (value["bytes"] if isinstance(value, dict) else value) or b""


def _is_text(content: bytes) -> bool:
    """Older writers store text as bytes. No image is one printable line."""
    return content.decode(errors="surrogateescape").isprintable()


def _file_name(row: int, stored: str) -> str:
    """Stored names need not differ, so each follows its row's number."""
    return posixpath.join(str(row), posixpath.basename(stored)).rstrip("/")


def _named(value: Any, feature: Any) -> Any:
    """Turn a ClassLabel's number into its name. -1 is its mark for no label."""
    if isinstance(feature, list):
        feature = {"feature": feature[0]}
    if not isinstance(feature, dict):
        return value
    if isinstance(value, list):
        return [_named(each, feature.get("feature")) for each in value]
    if isinstance(value, int) and (names := feature.get("names")):
        return names[value] if value >= 0 else None
    return value
