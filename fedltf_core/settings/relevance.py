"""Refuse settings that are each in range but make no sense together."""

from collections.abc import Iterable

from fedltf_core.errors import IdleOverrideError, SettingsError, suggestion
from fedltf_core.settings.catalogue import choices
from fedltf_core.settings.groups import LABEL_SETS
from fedltf_core.settings.privacy import private_run_conflict, refuse_what_needs_clear_sums
from fedltf_core.settings.schema import Settings

ANDC_NEEDS_A_POOL = (
    "noise=andc deals images by their wrong labels, and these are already at sites. "
    "Use noise=symmetric, noise=pairflip or noise=dcan."
)
_OF_PATHS = ("data.exclude", "data.label_pattern", "data.group_pattern")
_OF_TABLES = (
    "data.columns.",
    "data.encoding",
    "data.blank_label",
    "data.splits",
    "data.accepted",
    "data.absent",
    "data.separator",
)


def refuse_conflicts(settings: Settings) -> None:
    """Raise a SettingsError for the first pair of settings that cannot both hold."""
    _refuse_data_conflicts(settings)
    if conflict := private_run_conflict(settings):
        raise SettingsError(conflict)
    if unknown := set(settings.aggregator.phases or ()) - settings.phases.keys():
        raise SettingsError(
            f"aggregator.phases names {min(unknown)}, which is no phase of {settings.method}. "
            + suggestion(min(unknown), settings.phases)
        )
    if settings.runtime == "ray" and ":" in settings.device:
        raise SettingsError(
            f"device={settings.device} cannot be used on Ray, which numbers its workers' GPUs "
            "itself. Use device=cuda, and choose the GPU with CUDA_VISIBLE_DEVICES."
        )
    if settings.noise.least > settings.noise.most:
        raise SettingsError(
            f"noise.least={settings.noise.least:g} is above noise.most={settings.noise.most:g}. "
            "Lower it."
        )
    for name, phase in settings.phases.items():
        if conflict := phase.conflict(name, settings):
            raise SettingsError(conflict)
    refuse_what_needs_clear_sums(settings)


def refuse_what_findings_lack(settings: Settings, *, is_private: bool) -> None:
    """Only the probe of fedltf_plus, on a frozen backbone, learns several findings."""
    trained = [name for name, phase in settings.phases.items() if phase.backbone_batch_size]
    if is_private:
        what, remedy = "privacy.epsilon", "Drop it; secure sums still work"
    elif not settings.sums_features:
        what, remedy = f"method={settings.method}", "Use `fedltf train`, with no other method"
    elif trained or not settings.ends_with_folds:
        rounds = " ".join(f"{name}.rounds=0" for name in trained)
        what, remedy = "training the backbone", f"Set {rounds or 'no phase after the probe'}"
    elif settings.noise.type != "none":
        what, remedy = f"noise={settings.noise.type}", "Drop it"
    elif settings.data.ordered:
        what, remedy = "data.ordered", "Drop it"
    else:
        return
    raise SettingsError(
        f"The images have several findings each, and {what} is only for one class. {remedy}, or "
        "name one column with data.columns.label."
    )


def _refuse_data_conflicts(settings: Settings) -> None:
    data = settings.data
    if data.type in LABEL_SETS and data.label_set not in LABEL_SETS[data.type]:
        raise SettingsError(
            f"{data.type} has no data.label_set={data.label_set}. "
            + suggestion(data.label_set or "", LABEL_SETS[data.type])
        )
    if settings.runtime == "deploy" and data.reviews:
        raise SettingsError(
            "Reviews never leave a deployed site: each applies the reviews.csv beside its "
            "site.toml. Drop data.reviews."
        )
    if not data.is_user_data:
        return
    if settings.runtime == "deploy" and (data.type != "sites" or data.path):
        raise SettingsError(
            "Deployed sites read their own images, named in their node config. Drop data and "
            "data.path; data.test can name a test set on the server."
        )
    key, example = ("labels", "labels.csv") if data.type == "table" else ("path", "images")
    if getattr(data, key) is None and not settings.sites_bring_data:
        raise SettingsError(f"data={data.type} needs data.{key}, as in data.{key}={example}.")
    if settings.noise.type == "asymmetric" and not settings.noise.map:
        raise SettingsError(
            f"noise=asymmetric has no class map for data={data.type}. Give one, as in "
            "noise.map=cat:dog,dog:cat, or use noise=symmetric."
        )
    if settings.noise.type == "andc" and data.type == "sites":
        raise SettingsError(ANDC_NEEDS_A_POOL)
    read = [data.test, data.path if data.type in ("folder", "sites") else None]
    for folder in filter(None, read):
        if settings.output_dir.is_relative_to(folder):
            raise SettingsError(
                f"output_dir={settings.output_dir} lies among the images in {folder}, which are "
                "never written to. Work from another folder, or name an output_dir outside it."
            )


def refuse_idle_overrides(keys: Iterable[str], settings: Settings) -> None:
    """Raise an IdleOverrideError for the first of the user's keys that can have no effect."""
    for key in keys:
        if missing := _requirement(key, settings):
            raise IdleOverrideError(
                f"{key} cannot affect this run: it needs {missing}. Add that, or drop it.", key
            )


def _requirement(key: str, settings: Settings) -> str | None:
    """Say what the run lacks for a key to have any effect; None if it lacks nothing."""
    block, _, name = key.partition(".")
    if block in settings.phases:
        return settings.phases[block].requirement(name, block, settings)
    if block == "ssl" and not any(
        phase.self_supervised and phase.rounds for phase in settings.phases.values()
    ):
        return "a method with a pretrain phase, such as method=fedltf, and pretrain.rounds above 0"
    if key == "noise.blocks" and settings.data.images_of != "cifar100":
        return "data=cifar100"
    if key == "noise.blocks" and settings.noise.map:
        return "the data's own class map, not noise.map"
    has_code = any(phase.code_name for phase in settings.phases.values())
    if key == "config_dir" and settings.method in choices("method") and not has_code:
        return "method= with the name of a file in its method/"
    if (
        key == "keep_better_phase"
        and settings.keep_better_phase
        and len(settings.classifier_phases) < 2
    ):
        return "two phases that train a classifier, such as a probe and finetune.rounds above 0"
    if key == "report.tsne_images" and not settings.report.draw:
        return "report.draw=true"
    if key == "federation.patience" and settings.runtime != "deploy":
        return "sites on separate machines, as with `fedltf deploy run`"
    if key == "privacy.delta" and not settings.is_private:
        return "privacy.epsilon"
    if block == "execution":
        return _execution_requirement(name, settings)
    if block == "ray" and settings.runtime != "ray":
        return "runtime=ray"
    if key in _OF_PATHS and settings.sites_bring_data and not settings.data.test:
        return "data.test, or the site's own site.toml"
    if key == "data.accepted" and not settings.data.columns.verdict:
        return "data.columns.verdict"
    if key.startswith(_OF_TABLES) and settings.data.type == "sites":
        where = "the site's own site.toml" if settings.sites_bring_data else "data=table"
        return None if settings.data.test else f"a table as data.test, or {where}"
    if key == "data.train_images" and settings.sites_bring_data:
        return "a simulation, or a public data set"
    if key == "partition.sites" and settings.runtime == "deploy":
        return (
            "`flwr run`; a deployment has the sites that it lists" if settings.deployment else None
        )
    if block == "partition" and settings.data.type == "sites":
        return "data that is not yet at sites, such as data=folder"
    if key in ("partition.alpha", "federation.fraction") and settings.partition.sites == 1:
        return "partition.sites above 1"
    return None


def _execution_requirement(name: str, settings: Settings) -> str | None:
    """Turning a key off is always allowed."""
    if not (settings.execution.lanes > 1 if name == "lanes" else settings.execution.graphs):
        return None
    if not any(p.rounds and p.can_be_replayed for p in settings.phases.values()):
        return "a phase whose step can be replayed, as in method=fedltf or method=fedavg"
    if name == "lanes" and settings.runtime != "inprocess":
        return "a simulation with runtime=inprocess"
    return None
