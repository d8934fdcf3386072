"""The folders of a deployment: one for the server, and one to hand to each site."""

import ipaddress
import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedltf.deploy.toml_files import ServerFile, SiteFile, read_toml
from fedltf_core.errors import DataError, SettingsError

DEFAULT_PORT = 9443
_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9]([a-z0-9.-]*[a-z0-9])?))(:(?P<port>\d{1,5}))?"
)
_SITE_NAME = re.compile(r"\w([\w .-]{0,62}\w)?")
STATE_FORMAT = 1


@dataclass(frozen=True)
class SiteFolder:
    """A site's part of a deployment. Its start script keeps what is current in `run/`."""

    path: Path

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not ((folder := folder.expanduser().resolve()) / "site.toml").is_file():
            raise SettingsError(
                f"{folder} has no site.toml. Name the folder that the site was sent."
            )
        return cls(folder)

    @property
    def authority(self) -> Path:
        return self.path / "ca.crt"

    @property
    def key(self) -> Path:
        return self.path / "node.key"

    @property
    def node_config(self) -> Path:
        return self.path / "run" / "node-config.toml"

    @property
    def worker_secret(self) -> Path:
        """Only a process that can read it gets the SuperNode's orders."""
        return self.path / "run" / "worker-secret"

    @property
    def connection_file(self) -> Path:
        return self.path / "run" / "connection.json"

    @property
    def job_file(self) -> Path:
        return self.path / "run" / "job.json"

    @property
    def work_dir(self) -> Path:
        return self.path / Path(self.read().work_dir or "work").expanduser()

    def read(self) -> SiteFile:
        return read_toml(self.path / "site.toml", SiteFile)


@dataclass(frozen=True)
class ServerFolder:
    """The server's part of a deployment: server.toml, certificates and the sites' public keys."""

    path: Path

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Take a deployment's folder, or the server's own."""
        folder = folder.expanduser().resolve()
        try:
            for path in (folder / "server", folder):
                if (path / "server.toml").is_file():
                    return cls(path)
        except PermissionError:
            raise SettingsError(
                f"{folder} is another account's. Run this as the user who runs the server."
            ) from None
        raise SettingsError(
            f"{folder} holds no deployment. Name the folder that `fedltf deploy init` wrote."
        )

    @property
    def authority(self) -> Path:
        """The CA certificate, which signed the server's."""
        return self.path / "ca.crt"

    @property
    def flwr_home(self) -> Path:
        return self.path / "run" / "flwr-home"

    @property
    def start_file(self) -> Path:
        """Exists while the server is ready for runs."""
        return self.path / "run" / "start.json"

    @property
    def start_id(self) -> str:
        """Differs after each restart."""
        return str(read_state(self.start_file).get("id", ""))

    @property
    def sites_file(self) -> Path:
        """Says when each site was last seen."""
        return self.path / "run" / "sites.json"

    def read(self) -> ServerFile:
        return read_toml(self.path / "server.toml", ServerFile)

    def site_folder(self, name: str) -> Path:
        """Return where `init` and `add` write the folder that a site is sent."""
        return self.path.parent / "sites" / name

    def keys(self) -> dict[str, Path]:
        """Return each site's public key file, by the site's name."""
        return {file.stem: file for file in sorted((self.path / "keys").glob("[!.]*.pub"))}


def split_address(address: str) -> tuple[str, int]:
    """Split HOST, HOST:PORT or [IPV6]:PORT into host and port."""
    match = _ADDRESS.fullmatch(address.lower())
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port < 65536 or match["name"] == "0.0.0.0":
        raise SettingsError(
            f"--server {address} is not an address. Give the name or IP address at which the sites "
            "reach this machine, as HOST or HOST:PORT."
        )
    if match["v6"]:
        try:
            ipaddress.IPv6Address(match["v6"])
        except ValueError as error:
            raise SettingsError(
                f"--server {address} is not an address ({error}). Correct it."
            ) from None
    return match["v6"] or match["name"], port


def require_site_name(name: str) -> None:
    if not _SITE_NAME.fullmatch(name):
        raise SettingsError(
            f"{name!r} cannot be a site's name. Use up to 64 letters and digits, with spaces, "
            "dots or hyphens between them."
        )


def latest_site_run(folder: Path) -> Path | None:
    """Return the folder of the run that ended last at a deployed site; None if this is no site."""
    if not os.path.isfile(folder / "site.toml"):
        return None
    site, work = SiteFolder(folder).read(), SiteFolder(folder).work_dir
    if not (tables := list(work.glob("runs/*/suspects.csv"))):
        raise DataError(
            f"No run has finished at {site.site}: there is no suspects.csv under {work}. "
            "Keep start.sh running until the coordinator has completed one."
        )
    # Someone may have saved an old table in a spreadsheet.
    models = [model for each in tables if (model := each.with_name("model.safetensors")).exists()]
    return max(models or tables, key=lambda each: each.stat().st_mtime_ns).parent


def write_state(file: Path, **values: object) -> None:
    """Replace the file whole, so that no reader sees a part. This loads no PyTorch."""
    temporary = file.with_name(f".{uuid.uuid4().hex}")
    with temporary.open("w", encoding="utf-8") as stream:
        json.dump({"format_version": STATE_FORMAT, **values}, stream)
        stream.flush()
        os.fsync(stream.fileno())
    os.replace(temporary, file)


def read_state(file: Path) -> dict[str, Any]:
    """Return nothing for a file that is missing or damaged."""
    try:
        values = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    return values if values.pop("format_version", None) == STATE_FORMAT else {}
