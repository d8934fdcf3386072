"""The folders of a deployment: one for the server, and one to hand to each site."""

import ipaddress
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from fedltf.deploy.state_files import read_state
from fedltf_core.errors import DataError, LaterFormatError, SettingsError
from fedltf_core.settings.policy import Policy
from fedltf_core.settings.schema import TableSettings

DEPLOYMENT_FORMAT = 2  # Version 2 adds `production` and `[policy]`, and is written only with them.
PRODUCTION_PATIENCE, PRODUCTION_MIN_IMAGES = 86400, 5
DEFAULT_PORT = 9443

_ADDRESS = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9]([a-z0-9.-]*[a-z0-9])?))(:(?P<port>\d{1,5}))?"
)
_SITE_NAME = re.compile(r"\w([\w .-]{0,62}\w)?")

Port = Annotated[int, Field(ge=1, le=65535)]
FileT = TypeVar("FileT", bound=BaseModel)


class ServerFile(BaseModel):
    """server.toml. Sites connect to `host` and `port`; `control_port` is on loopback only."""

    model_config = ConfigDict(extra="forbid")

    host: str
    port: Port
    control_port: Port
    production: bool = False

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def listen(self) -> str:
        """Take every interface, unless the sites can only be on this machine."""
        try:
            local = ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return f"{'127.0.0.1' if self.host == 'localhost' else '0.0.0.0'}:{self.port}"
        return self.address if local else f"{'[::]' if ':' in self.host else '0.0.0.0'}:{self.port}"


class SiteFile(BaseModel):
    """site.toml. All but `server` is the SuperNode's node config."""

    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    server: str
    site: str
    data_path: str = ""
    labels: str = ""
    work_dir: str = "work"
    device: str = ""
    min_images: PositiveInt = 1
    data: TableSettings = TableSettings()
    policy: Policy = Policy()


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
        for path in (folder / "server", folder):
            if (path / "server.toml").is_file():
                return cls(path)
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

    def keys(self) -> dict[str, Path]:
        """Return each site's public key file, by the site's name."""
        return {file.stem: file for file in sorted((self.path / "keys").glob("[!.]*.pub"))}


def read_toml(file: Path, kind: type[FileT]) -> FileT:
    """Read and validate server.toml or site.toml; raise a DataError that names any fault."""
    try:
        content: dict[str, Any] = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if content.pop("format_version", 1) not in range(1, DEPLOYMENT_FORMAT + 1):
            raise LaterFormatError(f"{file} is from a later FedLTF. Upgrade FedLTF.")
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        fault = problem["msg"]
        if (
            key.startswith("policy.")
            and key[7:].replace("-", "_").split(".")[0] in kind.model_fields
        ):
            fault = "it belongs above the line [policy]"
        raise DataError(f"{file}: {key} is wrong ({fault}). Correct it.") from None
    except (OSError, ValueError) as error:
        raise DataError(
            f"{file} cannot be read ({error}). "
            "Correct it; a path with backslashes goes in 'single quotes'."
        ) from error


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
    if not os.path.isfile(file := folder / "site.toml"):
        return None
    site = read_toml(file, SiteFile)
    work = folder / Path(site.work_dir or "work").expanduser()
    if not (tables := list(work.glob("runs/*/suspects.csv"))):
        raise DataError(
            f"No run has finished at {site.site}: there is no suspects.csv under {work}. "
            "Keep start.sh running until the coordinator has completed one."
        )
    # Someone may have saved an old table in a spreadsheet.
    models = [model for each in tables if (model := each.with_name("model.safetensors")).exists()]
    return max(models or tables, key=lambda each: each.stat().st_mtime_ns).parent
