"""Name the setting with which a run can go on, after a GPU has run out of memory."""

from fedltf_core.errors import GpuMemoryError
from fedltf_core.settings.blocks import leaves
from fedltf_core.settings.phases import PhaseSettings
from fedltf_core.settings.schema import Settings

_LANES = "execution.lanes"


def memory_keys(settings: Settings) -> dict[str, object]:
    """Return the settings that govern a GPU's memory, which a resume may therefore change."""
    written = leaves(settings.as_written())
    keys = [_LANES, *(f"{name}.batch_size" for name in settings.phases_of(PhaseSettings))]
    return {key: written[key] for key in keys if key in written}


def memory_overrides(settings: Settings, phase: str = "", images: int = 0) -> list[str]:
    """Return the override with which a resume needs less memory, if there is one.

    Args:
        phase: The phase whose training step failed, if it was one.
        images: The site's in that phase. A batch that is larger saves nothing by being halved.
    """
    values = memory_keys(settings)
    lanes, batch = values.get(_LANES), values.get(key := f"{phase}.batch_size")
    if settings.runtime == "inprocess" and isinstance(lanes, int) and lanes > 1:
        return [f"{_LANES}={lanes // 2}"]
    if not isinstance(batch, int) or (now := min(batch, images)) <= 2:
        return []
    while batch >= now:
        batch //= 2
    return [f"{key}={max(2, batch)}"]


def out_of_memory(
    who: str, settings: Settings, overrides: list[str], on_cpu: str = "resume with device=cpu"
) -> GpuMemoryError:
    """Return the error, whose text names `overrides`, or else what is left to try."""
    remedy = f"Stop other programs that use the GPU, or {on_cpu}"
    if overrides:
        remedy = f"Resume with {' '.join(overrides)}"
    if settings.runtime == "ray":  # Its workers share a GPU.
        remedy += ", or with a lower ray.workers"
    error = GpuMemoryError(f"{who} ran out of GPU memory. {remedy}.")
    error.overrides = overrides
    return error
