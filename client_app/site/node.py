"""A deployed site's own config, its approved method files, and its log of all that it sent.

Where a deployed site keeps things follows from its own node config alone. A user's method file
is text until it is approved.
"""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from flwr.app import Array, Message
from pydantic import ValidationError

from client_app.site.folder import SiteStore, folder_name
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.errors import RefusedError, SettingsError
from fedltf_core.settings.blocks import Tree, assign
from fedltf_core.settings.groups import DataSettings, ReadingSettings
from fedltf_core.settings.phases import PluginSettings
from fedltf_core.settings.plugin_code import code_digest
from fedltf_core.settings.policy import NO_POLICY, Policy
from fedltf_core.settings.schema import Settings
from fedltf_core.storage.files import (
    FORMAT_VERSION,
    FROZEN_FOLDER,
    append_to_log,
    atomic_write,
    private_folder,
)
from fedltf_core.wire.protocol import AWAITING_APPROVAL, REFUSED, Order

_MOST_FILES, _MOST_BYTES = 16, 2**20
SENT_LOG = "sent.jsonl"
_MOST_VALUES_SHOWN = 64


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


def keep_method_files(bundle: bytes, node: Node) -> None:
    """Copy the method files out of Flower's bundle, each named by its SHA-256, to be read."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        names = [n for n in archive.namelist() if n.startswith("conf/method/") and n[-3:] == ".py"]
        for name in names[:_MOST_FILES]:
            with archive.open(name) as member:
                source = member.read(_MOST_BYTES + 1)
            file = node.method_files / f"{hashlib.sha256(source).hexdigest()}.py"
            if len(source) <= _MOST_BYTES and not file.exists():
                with atomic_write(file) as temporary:
                    temporary.write_bytes(source)


def approved_file(phase: PluginSettings, node: Node) -> tuple[Path, bytes]:
    """Return the phase's file and its content, or raise RefusedError if that is not approved."""
    unapproved = None
    for file in sorted(node.method_files.glob("*.py")):
        if code_digest(source := file.read_bytes()) == phase.digest:
            if (digest := hashlib.sha256(source).hexdigest()) in node.policy.approved_code:
                return file, source
            unapproved = digest
    if not unapproved:
        raise RefusedError(f"{phase.code:.60}.py is not in the run's bundle, or is over 1 MB")
    raise RefusedError(
        f"it has not approved the code in {phase.code:.60}.py. The site can read the copy in the "
        f"folder `methods` of its work-dir, and add {unapproved} to `approved-code` in its "
        "site.toml"
    )


def log_sent(folder: Path, reply: Message, **about: object) -> None:
    """Describe the reply itself, not what went into it, so that nothing can be missing."""
    line = {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **about,
    }
    if reply.has_error():
        if reply.error.code == AWAITING_APPROVAL:  # A fixed text, every few seconds.
            return
        line["error"] = reply.error.reason
        line |= {"refused": True} if reply.error.code == REFUSED else {}
    else:
        line["text"] = {name: dict(record) for name, record in reply.content.config_records.items()}
        line["arrays"] = {
            f"{group}/{name}": {
                "shape": array.shape,
                "bytes": len(array.data),
                **({"values": array.numpy().tolist()} if _is_small(array) else {}),
            }
            for group, record in reply.content.array_records.items()
            for name, array in record.items()
        }
    append_to_log(folder / SENT_LOG, json.dumps(line))


def _is_small(array: Array) -> bool:
    return math.prod(array.shape) <= _MOST_VALUES_SHOWN
