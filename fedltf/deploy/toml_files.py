"""The files of a deployment: server.toml and site.toml, and those that start its programs."""

import getpass
import ipaddress
import os
import shlex
import shutil
import sys
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from fedltf.processes import program
from fedltf_core import __version__
from fedltf_core.errors import DataError, LaterFormatError, SettingsError
from fedltf_core.fingerprint import code_fingerprint
from fedltf_core.settings.blocks import leaves
from fedltf_core.settings.groups import ReadingSettings
from fedltf_core.settings.policy import USUAL_MIN_IMAGES, Policy

_FORMAT = 3
_COLUMNS = "# data.columns.label = 'diagnosis'\n# data.columns.group = 'patient_id'"
Port = Annotated[int, Field(ge=1, le=65535)]
RELEASE_ROUTE = "/fedltf/release"
_IS_SERVICE = "FEDLTF_SERVICE"
_PASSED_ON = ("HTTPS_PROXY", "NO_PROXY", "https_proxy", "no_proxy", "HF_HOME", "FEDLTF_CACHE")


class ServerFile(BaseModel):
    """server.toml. Sites connect to `host` and `port`; `control_port` is on loopback only.

    The sites of a `trial` say yes by themselves, so they must all be on this machine.
    """

    model_config = ConfigDict(extra="forbid")

    host: str
    port: Port
    control_port: Port
    trial: bool = False

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_local(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def listen(self) -> str:
        """Take every interface, unless the sites can only be on this machine."""
        if self.is_local:
            return self.address.replace("localhost", "127.0.0.1")
        return f"{'[::]' if ':' in self.host else '0.0.0.0'}:{self.port}"

    def text(self) -> str:
        trial = (
            "# Its sites say yes by themselves, so the host must be this machine.\ntrial = true\n"
        )
        return f"""\
format_version = {_FORMAT}
# Where the sites reach this machine. Open this port, and no other.
{_lines({"host": self.host, "port": self.port})}
# On loopback, and only for the account that runs the server.
control_port = {self.control_port}
{trial if self.trial else ""}"""


class SiteFile(BaseModel):
    """site.toml. All but `server` is the SuperNode's node config."""

    model_config = ConfigDict(extra="forbid", alias_generator=lambda name: name.replace("_", "-"))

    server: str
    site: str
    data_path: str = ""
    labels: str = ""
    work_dir: str = "work"
    device: str = ""
    min_images: PositiveInt = USUAL_MIN_IMAGES
    data: ReadingSettings = ReadingSettings()
    policy: Policy = Policy()

    def reading(self) -> dict[str, Any]:
        """Return the `data` keys that are set, as overrides name them."""
        return leaves({"data": self.data.model_dump(exclude_defaults=True)})

    def text(self) -> str:
        policy = self.policy.model_dump()

        def rule(key: str, example: str = "") -> str:
            return _lines({key: policy[key]}) or f"# {key} = {example}"

        return f"""\
format_version = {_FORMAT}
{_lines({"server": self.server, "site": self.site, "device": self.device or None})}

# Relative paths start from this file's folder. Restart the site after you change one.
# Your images, as <class>/<image>. They are only read.
{_lines({"data-path": self.data_path}, literal=True)}
# A table of the images and their labels, if the folders are not the classes.
{_lines({"labels": self.labels}, literal=True)}
# How to read them, where that has to be said:
{_lines(self.reading()) or _COLUMNS}
# Gets the decoded images, and each run's model and suspect labels.
{_lines({"work-dir": self.work_dir}, literal=True)}
# The fewest images that a statistic may rest on. With secure sums, over all the sites.
min-images = {self.min_images}

# A change to the policy holds at once. The keys above must stay above this table.
[policy]
# With false, a run may let the coordinator read this site's own part.
{rule("secure-aggregation")}
# The fewest sites in a secure sum, this one included. Without it, 3, or 2 in a run of two.
{rule("min-peers", "3")}
# Which runs wait for `fedltf deploy approve` on this folder. With on-change, the first run and
# any whose terms differ. With ask, every run. With always, none.
{rule("approve")}
# The methods that this site takes part in. Empty allows all.
{rule("methods")}
# The SHA-256 digests of the users' method files that may run here.
{rule("approved-code")}
# The most that all runs together may spend, at delta. It refuses a run without privacy.epsilon.
{rule("max-epsilon", "10.0")}
{rule("delta")}
"""


FileT = TypeVar("FileT", ServerFile, SiteFile)


def read_toml(file: Path, kind: type[FileT]) -> FileT:
    """Read either file, and bring an earlier one up to date. A DataError names any fault."""
    try:
        content: dict[str, Any] = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if (version := content.get("format_version", 1)) not in range(1, _FORMAT + 1):
            raise LaterFormatError(f"{file} is from a later FedLTF. Upgrade FedLTF.")
        return _validated(content, kind) if version == _FORMAT else _upgraded(file, content, kind)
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


def _validated(content: dict[str, Any], kind: type[FileT]) -> FileT:
    return kind.model_validate({k: value for k, value in content.items() if k != "format_version"})


def _upgraded(file: Path, content: dict[str, Any], kind: type[FileT]) -> FileT:
    from fedltf_core.storage import files, migrations  # They load PyTorch.

    migrate = migrations.migrated_site_file if kind is SiteFile else migrations.migrated_server_file
    content, changes = migrate(content)
    settings, earlier = _validated(content, kind), file.with_name(f"{file.name}.before-upgrade")
    with suppress(OSError):  # The same values then hold, and this is said again.
        shutil.copy(file, earlier)
        with files.atomic_write(file, files.AS_USUAL) as temporary:
            temporary.write_text(settings.text(), encoding="utf-8")
        changes.append(f"The earlier file is now {earlier.name}.")
    print(f"{file} is from an earlier FedLTF. {' '.join(changes)}", file=sys.stderr, flush=True)
    return settings


def _lines(values: dict[str, Any], *, literal: bool = False) -> str:
    """Return lines to go between the comments, which tomli-w cannot write. None has no line."""

    def line(key: str, value: Any) -> str:
        if literal and value.isprintable() and "'" not in value:  # It can take a backslash.
            return f"{key} = '{value}'"
        return key + tomli_w.dumps({"x": value})[1:].rstrip("\n")

    return "\n".join(line(key, value) for key, value in values.items() if value is not None)


def nginx_conf(server: ServerFile) -> str:
    """Return the reverse proxy that keeps Flower's control routes away from the sites."""
    temporary = "\n".join(
        f"    {kind}_temp_path run/nginx;"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
# Written from server.toml at every start. Sites reach only Flower's node routes and our release.
daemon off;
pid run/nginx.pid;
error_log stderr warn;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
{temporary}
    upstream superlink {{
        server 127.0.0.1:{server.control_port};
        keepalive 32;
        keepalive_timeout 2s;
    }}
    server {{
        listen {server.listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 16m;  # Flower sends arrays in pieces of up to 5 MB.
        location /v1/fleet/ {{
            # With a path here, nginx passes on the normalised one that it matched.
            proxy_pass https://superlink/v1/fleet/;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
            proxy_request_buffering off;
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate ca.crt;
        }}
        location = {RELEASE_ROUTE} {{ return 200 "{__version__} {code_fingerprint()}"; }}
        location / {{ return 403; }}
    }}
}}
"""


def start_script(role: str, fedltf: str) -> str:
    """Return start.sh for the `role` "server" or "site". `fedltf` is the command's path here."""
    return f"""\
#!/bin/sh
# Runs this {role} until it is stopped. Set FEDLTF if the fedltf command is not on the PATH.
: "${{FEDLTF:=$(command -v fedltf)}}"
[ -n "$FEDLTF" ] || FEDLTF={shlex.quote(fedltf)}
exec "$FEDLTF" deploy {role} "$(dirname -- "$0")" "$@"
"""


def write_service(role: str, folder: Path, paths: Sequence[Path] = ()) -> None:
    """Write the systemd unit that starts the folder with these `paths`, as this account does."""

    def quoted(text: object) -> str:
        escaped = str(text).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%")
        return '"' + escaped.replace("\n", "\\n") + '"'

    user, command = getpass.getuser(), (folder / "start.sh", *paths)
    as_root = "# It must not run as root. Make the user fedltf, and give it this folder.\n"
    unit = f"""\
# Each start by hand writes this anew, with that start's user, folder and data path, and puts its
# HTTPS_PROXY and NO_PROXY into service.env. Then copy this to /etc/systemd/system, and enable it.
{as_root if user == "root" else ""}[Unit]
Description=FedLTF {role}
After=network-online.target
Wants=network-online.target
RequiresMountsFor={" ".join(map(quoted, (folder, *paths)))}

[Service]
User={"fedltf" if user == "root" else user}
Environment={quoted(f"FEDLTF={program('fedltf')}")} {_IS_SERVICE}=1
EnvironmentFile=-{str(folder / "service.env").replace("%", "%%")}
ExecStart={" ".join(map(quoted, command)).replace("$", "$$")}
Restart=always
RestartSec=10
# A fault in the settings needs a person.
RestartPreventExitStatus={SettingsError.exit_code}
SuccessExitStatus=130
KillMode=mixed
NoNewPrivileges=true
UMask=0077

[Install]
WantedBy=multi-user.target
"""
    (folder / f"fedltf-{role}.service").write_text(unit, encoding="utf-8")


def keep_this_start(role: str, folder: Path, paths: Sequence[Path] = ()) -> None:
    """Have the folder's systemd unit repeat this start, unless that unit has made it."""
    if _IS_SERVICE not in os.environ:
        write_service(role, folder, paths)
        # Not in the unit, which all can read: a proxy's address may have a password.
        lines = (
            f"{key}={shlex.quote(os.environ[key])}\n" for key in _PASSED_ON if key in os.environ
        )
        (file := folder / "service.env").touch(0o600)
        file.write_text("".join(lines), encoding="utf-8")
