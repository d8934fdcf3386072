"""What conf/ offers."""

from pathlib import Path

import fedltf_core

# Found by path, because a user's own conf.py would shadow an import.
CONF_DIR = Path(fedltf_core.__file__).resolve().parent.parent / "conf"
GROUPS = ("preset", "method", "ssl", "aggregator", "model", "data", "partition", "noise")


def choices(group: str) -> dict[str, str]:
    """Map each choice of a group to its description, the first comment of its file."""
    return {file.stem: _description(file) for file in sorted((CONF_DIR / group).glob("*.yaml"))}


def _description(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    comments = (line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
    return next(comments, "")
