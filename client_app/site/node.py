"""Where a site keeps things. A deployed one takes that from its own node config alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from client_app.site.folder import SiteStore, folder_name
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.errors import SettingsError
from fedltf_core.settings.groups import DataSettings, ReadingSettings
from fedltf_core.settings.policy import NO_POLICY, Policy
from fedltf_core.settings.schema import Settings
from fedltf_core.settings.tree import Tree, assign
from fedltf_core.storage.files import FROZEN_FOLDER, private_folder
from fedltf_core.wire.protocol import Order


@dataclass(frozen=True)
class Node:
    """A deployed site, as its SuperNode's node config describes it.

    Attributes:
        installed: It runs its own FedLTF and has a policy, unlike a node of a user's own SuperLink.
    """

    name: str
    work_dir: Path
    data_path: Path | None
    labels: Path | None
    device: str | None
    min_images: int = 1
    reading: ReadingSettings = field(default_factory=ReadingSettings)
    reviews: Path | None = None
    folder: Path | None = None
    policy: Policy = NO_POLICY
    installed: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self | None:
        """Return None for a node of a simulation."""
        if "site" not in config:
            return None

        def path(key: str) -> Path | None:
            return Path(str(config[key])).expanduser().resolve() if config.get(key) else None

        work_dir, device = path("work-dir") or Path.cwd() / "work", config.get("device")
        return cls(
            str(config["site"]).strip(),
            work_dir,
            path("data-path"),
            path("labels"),
            str(device) if device else None,
            _min_images(config.get("min-images", 1)),
            _reading(config),
            path("reviews"),
            path("site-dir"),
            _policy(str(config["policy"])) if "policy" in config else NO_POLICY,
            "policy" in config,
        )

    @property
    def records(self) -> Path:
        """Holds what must outlast the work folder, such as approvals. It is beside site.toml."""
        return (self.folder or self.work_dir) / "records"

    @property
    def method_files(self) -> Path:
        return self.work_dir / "methods"

    @property
    def cache_folder(self) -> Path:
        return self.work_dir / "cache"

    @property
    def cache(self) -> ImageCache:
        return ImageCache(self.cache_folder)

    def close_to_others(self) -> None:
        """Make the folders that hold pixels, file names and keys, for the site's account alone."""
        for folder in (self.work_dir, self.work_dir / "runs", self.cache_folder, self.records):
            private_folder(folder)

    def data_settings(self, agreed: DataSettings | None = None) -> DataSettings:
        """Describe this site's images, in the form that the server fixed if it has."""
        root = self.data_path or (self.labels.parent if self.labels else None)
        if root is None:
            raise SettingsError("its node config has no data-path")
        if not self.labels and self.work_dir.is_relative_to(root):
            raise SettingsError("its work-dir lies inside its data-path")
        fixed = {
            "classes",
            "findings",
            "image_size",
            "channels",
            "fit",
            "white_level",
            "window",
            "float_range",
            "interpolation",
            "near_duplicates",
            "look_alikes",
            "file_by_file",
            "settled",
        }
        told = agreed.model_dump(include=fixed) if agreed else {"findings": "auto"}
        values = dict(self.reading) | told
        marks = (*(self.reading.unlabelled or ()), *((agreed and agreed.unlabelled) or ()))
        values["unlabelled"] = marks or None
        return DataSettings(
            type="table" if self.labels else "folder",
            path=root,
            labels=self.labels,
            **values,
        )


def _reading(config: Mapping[str, object]) -> ReadingSettings:
    tree: Tree = {"columns": {}}
    try:
        for key, value in config.items():
            if key.startswith("data."):
                assign(tree, key.removeprefix("data."), str(value))
        return ReadingSettings.model_validate(tree)
    except (ValidationError, KeyError, TypeError) as error:
        keys = ", ".join(f"data.{key}" for key in ReadingSettings.model_fields)
        raise SettingsError(
            f"its node config has a data key or value that is not allowed; the keys are {keys}"
        ) from error


def _policy(text: str) -> Policy:
    try:
        return Policy.model_validate_json(text)
    except ValidationError as error:
        raise SettingsError("its node config has a policy that cannot be read") from error


def _min_images(value: object) -> int:
    if not (str(value).strip().isdecimal() and (count := int(str(value))) >= 1):
        raise SettingsError(f"its node config has min-images={value}, not a whole number from 1")
    return count


def min_images(settings: Settings, node: Node | None) -> int:
    """Return the fewest images that a statistic may rest on. A run cannot lower a site's own."""
    return max(settings.federation.min_images, node.min_images if node else 1)


def folder_for(order: Order, node: Node | None) -> SiteStore:
    """Return the site's folder for the order's run: in its work-dir, or in the run folder."""
    if node:
        if order.site != node.name:
            raise SettingsError(f"this node is {node.name}, and the order is for {order.site}")
        return SiteStore(node.work_dir / "runs" / folder_name(order.run_id))
    if order.settings.runtime == "deploy":
        raise SettingsError("its node config has no site")
    if not order.settings.output_dir.is_dir():
        raise SettingsError(
            "the run folder is not on this machine; put output_dir on a shared disk"
        )
    run = order.settings.output_dir
    shared = run / FROZEN_FOLDER if order.settings.backbone_is_frozen else None
    return SiteStore(private_folder(run / "sites") / folder_name(order.site), shared)
