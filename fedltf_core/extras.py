"""Libraries that only some features need."""

from importlib import import_module
from typing import Any

from fedltf_core.errors import SettingsError


def import_extra(module: str, extra: str) -> Any:
    """Import a module, or raise SettingsError naming the extra that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise SettingsError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"In a clone of FedLTF, run: pip install '.[{extra}]'"
        ) from error
