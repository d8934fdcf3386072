"""Which runs `privacy.epsilon` can cover. The server asks this, and so does every site."""

from fedltf_core.settings.phases import RidgeSettings
from fedltf_core.settings.schema import Settings

_READ_FILE_BY_FILE = ("folder", "sites", "table")
_NAMED_DATA_KEYS = {"classes": "cat,dog", "channels": "3", "image_size": "128"}


def with_private_values(settings: Settings) -> Settings:
    """Give a new private run the values that no image may decide."""
    if not settings.is_private:
        return settings
    values: dict[str, object] = {"data.file_by_file": settings.data.type in _READ_FILE_BY_FILE}
    values["federation.min_images"] = 1
    values |= {"data.look_alikes": False} if settings.data.look_alikes else {}
    values |= {f"{name}.weigh_sites": False for name in settings.phases_of(RidgeSettings)}
    return settings.with_values({k: v for k, v in values.items() if not settings.fixes(k)})


def private_run_conflict(settings: Settings) -> str | None:
    """Say what a private run cannot cover, and the setting that it can; None if it covers all."""
    if not settings.is_private:
        return None
    cause = _in_phases(settings) or _in_federation(settings) or _in_data(settings)
    return cause and f"privacy.epsilon cannot cover {cause}"


def unnamed_data_keys(settings: Settings) -> list[str]:
    """List the keys that would be read from the images, and that a private run must name."""
    if settings.data.type not in _READ_FILE_BY_FILE:
        return []
    return [f"data.{key}" for key in _NAMED_DATA_KEYS if getattr(settings.data, key) is None]


def _in_phases(settings: Settings) -> str | None:
    private = [name for name, phase in settings.phases.items() if phase.has_private_form]
    if len(private) != 1:
        return (
            f"method={settings.method}. It covers one closed-form probe on a frozen backbone: use "
            "method=fedltf_plus finetune.rounds=0, or privacy.secure_aggregation=true alone."
        )
    if others := [n for n, phase in settings.phases.items() if phase.rounds and n not in private]:
        return (
            f"the gradient steps of {' and '.join(others)}. Add "
            f"{' '.join(f'{name}.rounds=0' for name in others)}; model=pretrained has good "
            "features without them."
        )
    if settings.model.source:
        return "model.from, whose weights may have learnt from these images. Use model.name."
    for name, probe in settings.phases_of(RidgeSettings).items():
        if probe.weigh_sites:
            return f"{name}.weigh_sites=true, which needs a second fit. Drop it."
    return None


def _in_federation(settings: Settings) -> str | None:
    if settings.federation.fraction < 1:
        return "a sample of the sites. Use federation.fraction=1."
    if settings.federation.min_images > 1:
        return (
            "a minimum number of images, by which one image would release the others. The noise "
            "protects a few images as well as many, so use federation.min_images=1."
        )
    return None


def _in_data(settings: Settings) -> str | None:
    data = settings.data
    if unnamed := unnamed_data_keys(settings):
        examples = (f"{key}={_NAMED_DATA_KEYS[key.removeprefix('data.')]}" for key in unnamed)
        return (
            "classes or preprocessing that are read from the images. Name them, as in "
            f"{' '.join(examples)}."
        )
    if data.classes is not None and len(data.classes) < 2:
        return "a single class. Name two or more in data.classes."
    if data.type in _READ_FILE_BY_FILE and not data.file_by_file:
        return "data in which one file decides how others are read. Start a new run."
    if data.look_alikes:
        return "data.look_alikes=true, by which one image decides where another goes. Drop it."
    if settings.sites_bring_data and settings.noise.type != "none":
        return "synthetic noise at real sites, as one image changes the others'. Use noise=none."
    return None
