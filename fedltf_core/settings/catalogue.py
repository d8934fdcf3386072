"""Where conf/ is, and the choices that it offers in each Hydra group."""

from functools import cache
from pathlib import Path

import fedltf_core

_CORE = Path(fedltf_core.__file__).resolve().parent
# A wheel has it inside this package; the repository and Flower's bundle have it at the top.
CONF_DIR = _CORE / "conf" if (_CORE / "conf").is_dir() else _CORE.parent / "conf"
GROUPS = ("preset", "method", "ssl", "aggregator", "model", "data", "partition", "noise")


def choices(group: str) -> dict[str, str]:
    """Return the built-in choices of a group, each with its description."""
    return described_in(CONF_DIR / group)


@cache
def described_in(folder: Path) -> dict[str, str]:
    """Map the name of each YAML file to its description, which is its first comment."""
    return {file.stem: _description(file) for file in sorted(folder.glob("*.yaml"))}


def _description(file: Path) -> str:
    lines = file.read_text(encoding="utf-8").splitlines()
    comments = (line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
    return next(comments, "")


def hub_name(name: str) -> str:
    """Return `timm/resnet18.a1_in1k` also for `resnet18.a1_in1k` and `hf-hub:timm/resnet18…`."""
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").partition("@")[0]
    return name if "/" in name else f"timm/{name}"
