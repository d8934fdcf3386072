"""What conf/ offers."""

from functools import cache
from pathlib import Path

import fedltf_core

# Found by path, because a user's own conf.py would shadow an import.
CONF_DIR = Path(fedltf_core.__file__).resolve().parent.parent / "conf"
GROUPS = ("preset", "method", "ssl", "aggregator", "model", "data", "partition", "noise")


def choices(group: str) -> dict[str, str]:
    return described_in(CONF_DIR / group)


@cache
def described_in(folder: Path) -> dict[str, str]:
    """Map the name of each YAML file to its description, which is its first comment."""
    return {file.stem: _description(file) for file in sorted(folder.glob("*.yaml"))}


def _description(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    comments = (line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
    return next(comments, "")
