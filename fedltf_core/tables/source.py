"""A table's file, as bytes and as text."""

import gzip
import io
import json
import re
import zlib
from functools import cached_property
from pathlib import Path

from bs4.dammit import UnicodeDammit

from fedltf_core.errors import DataError
from fedltf_core.tables import table
from fedltf_core.tables.table import NoTableError, require_within_limits

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


class Source:
    """A table's file. Reads a file once, and only as far as a format asks for it."""

    def __init__(self, file: Path, encoding: str | None = None) -> None:
        self.file, self._encoding = file, encoding
        with file.open("rb") as stream:
            self.signature = stream.read(4)

    @cached_property
    def content(self) -> bytes:
        """The bytes, unpacked if they are gzipped."""
        require_within_limits(self.file, size=self.file.stat().st_size)
        content = self.file.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            try:
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(table.MAX_TABLE_BYTES + 1)
            except (OSError, EOFError, zlib.error) as error:
                raise DataError(
                    f"{self.file} is damaged ({error}). Copy or pack it again."
                ) from error
        require_within_limits(self.file, size=len(content))
        return content

    @cached_property
    def text(self) -> str:
        text = self._decoded[0].replace("\ufeff", "").rstrip("\x1a")
        if _CONTROL_CHARACTER.search(text):
            raise NoTableError(
                f"{self.file} is not text, nor a table in a format that can be read. Save it as "
                "CSV, xlsx, JSON or Parquet."
            )
        return text

    @property
    def notes(self) -> tuple[str, ...]:
        """Name the text's encoding, unless that is Unicode."""
        if (encoding := self._decoded[1]).lower().startswith("utf"):
            return ()
        return (f"{self.file.name} is read as {encoding}. data.encoding names another encoding.",)

    @cached_property
    def _decoded(self) -> tuple[str, str]:
        if self._encoding:
            try:
                return self.content.decode(self._encoding), self._encoding
            except UnicodeError as error:
                raise DataError(
                    f"{self.file} is not text in {self._encoding} ({error}). Correct "
                    "data.encoding, or drop it."
                ) from error
        usual = [json.detect_encoding(self.content), "cp1252"]
        decoded = UnicodeDammit(self.content, user_encodings=usual)
        return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"


def needs_guard(cell: str) -> bool:
    """Tell a formula. One that has a guard already needs another, to read back as it is."""
    bare = cell.lstrip("'")
    return bare.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(bare)


def without_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell) else cell
