"""The files that start a deployment's programs."""

import getpass
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from fedltf.deploy.toml_files import ServerFile
from fedltf.processes import program
from fedltf_core import __version__
from fedltf_core.errors import SettingsError
from fedltf_core.fingerprint import code_fingerprint

RELEASE_ROUTE = "/fedltf/release"
_IS_SERVICE = "FEDLTF_SERVICE"
_PASSED_ON = ("HTTPS_PROXY", "NO_PROXY", "https_proxy", "no_proxy", "HF_HOME", "FEDLTF_CACHE")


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
