"""The apostrophe that keeps a spreadsheet from running a cell as a formula."""

import re

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def needs_guard(cell: str) -> bool:
    """Tell a formula. One that has a guard already needs another, to read back as it is."""
    bare = cell.lstrip("'")
    return bare.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(bare)


def without_guard(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and needs_guard(cell) else cell
