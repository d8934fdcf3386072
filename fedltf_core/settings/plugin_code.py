"""The Python file of a user's method. It travels in Flower's bundle, pinned by its digest."""

import hashlib
import inspect
import sys
from pathlib import Path
from types import ModuleType

from fedltf_core.errors import SettingsError
from fedltf_core.settings.catalogue import CONF_DIR
from fedltf_core.settings.phases import UNWEIGHTED_AGGREGATORS, PluginSettings
from fedltf_core.settings.privacy import needs_clear_sums
from fedltf_core.settings.schema import Settings

_LEADING_ARGUMENTS = {"train": ("site",), "weigh": ("images", "reported")}


def code_file(name: str, config_dir: Path | None) -> Path:
    """Find a method's file. The bundle's copy comes first: a site may have no other."""
    files = [folder / "method" / f"{name}.py" for folder in (CONF_DIR, config_dir) if folder]
    if found := next(
        (file for file in (bundled_file(CONF_DIR, name), *files) if file.is_file()), None
    ):
        return found
    dropped = name.startswith("test_") or name.endswith("_test")
    raise SettingsError(
        f"The code of the method is not there. Put it in {files[-1]}"
        + (". Under `flwr run`, rename it too: Flower takes it for a test." if dropped else "")
    )


def bundled_file(conf_dir: Path, name: str) -> Path:
    """Name a method's file so that Flower keeps it, which it would not for test_x or x_test."""
    return conf_dir / "method" / f"user.{name}.code.py"


def with_code_pinned(settings: Settings) -> Settings:
    """Record the digest of each phase's code, so that a run cannot go on with other code."""
    for name, phase in settings.phases.items():
        if phase.code_name:
            digest = _current_digest(phase.code_name, settings.config_dir)
            settings = settings.with_values({f"{name}.digest": digest})
    return settings


def _current_digest(name: str, config_dir: Path | None) -> str:
    """Hash the code for a new run. A stale copy in the bundle must not pass for the user's file."""
    used, theirs = code_file(name, config_dir), (config_dir or CONF_DIR) / "method" / f"{name}.py"
    digest = code_digest(used.read_bytes())
    if theirs.is_file() and code_digest(theirs.read_bytes()) != digest:
        raise SettingsError(f"{used} differs from {theirs}. Copy yours over it, or remove it.")
    return digest


def code_digest(source: bytes) -> str:
    """Hash a file's content, whatever its line endings."""
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16]


def load_code(phase: PluginSettings, config_dir: Path | None) -> ModuleType:
    """Run the file afresh, so that no global outlives a message here if it would not deployed."""
    file = code_file(phase.code, config_dir)
    source = file.read_bytes()
    if code_digest(source) != phase.digest:
        raise SettingsError(
            f"The code of the method has changed since the run began. Put back {file}, "
            "or start a new run."
        )
    return run_source(phase, file, source)


def run_source(phase: PluginSettings, file: Path, source: bytes) -> ModuleType:
    """Run the very bytes that were checked, whatever has become of the file since."""
    module = ModuleType(f"fedltf_method_{phase.code}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    exec(compile(source, file, "exec"), module.__dict__)
    return module


def check_code(settings: Settings) -> None:
    """Import each plugin's file, and refuse one that fails or does not fit its phase."""
    for name, phase in settings.phases_of(PluginSettings).items():
        module = _checked(phase, settings.config_dir)
        if hasattr(module, "weigh") and phase.rounds and settings.privacy.secure_aggregation:
            cause = f"weigh in {phase.code}.py reads each site's numbers, which secure sums hide"
            raise needs_clear_sums(settings, cause, "Drop weigh")
        aggregator = settings.aggregator.in_phase(name)
        if hasattr(module, "weigh") and aggregator.type in UNWEIGHTED_AGGREGATORS:
            raise SettingsError(
                f"aggregator={aggregator.type} counts all sites alike, so it cannot serve weigh "
                f"in {phase.code}.py. Drop one of them."
            )


def _checked(phase: PluginSettings, config_dir: Path | None) -> ModuleType:
    try:
        module = load_code(phase, config_dir)
    except SettingsError:
        raise
    except Exception as error:
        raise SettingsError(
            f"{phase.code}.py fails when it is imported. Correct it: "
            f"{type(error).__name__}: {error}"
        ) from error
    for name, leading in _LEADING_ARGUMENTS.items():
        if name != "train" and not hasattr(module, name):
            continue
        try:
            inspect.signature(getattr(module, name)).bind(*leading, **phase.options)
        except (AttributeError, TypeError):
            wanted = ", ".join([*leading, *phase.options])
            raise SettingsError(
                f"{phase.code}.py needs `def {name}({wanted})`, to match the phase's options."
            ) from None
    return module
