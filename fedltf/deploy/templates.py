"""The text of the files that a deployment is given."""

import shlex
from pathlib import Path

import tomli_w

from fedltf.deploy.layout import DEPLOYMENT_FORMAT, ServerFile


def server_toml(server: ServerFile) -> str:
    return f"""\
format_version = {DEPLOYMENT_FORMAT}
# Where the sites reach this machine. Open this port, and no other.
{_toml(host=server.host, port=server.port)}
# On loopback only. Whoever reaches it can run code on the server and at every site.
control_port = {server.control_port}
"""


def site_toml(name: str, server: ServerFile) -> str:
    return f"""\
format_version = {DEPLOYMENT_FORMAT}
{_toml(server=server.address, site=name)}

# Relative paths start from this file's folder.
# Your images, as <class>/<image>. They are only read.
data-path = ''
# A table of the images and their labels, if the folders are not the classes.
labels = ''
# Its own names for its columns, where they have to be said:
# data.columns.label = 'diagnosis'
# data.columns.group = 'patient_id'
# Gets the decoded images, and each run's model and suspect labels.
work-dir = 'work'
# Apart from counts of labels, send nothing that rests on fewer images, whatever a run asks for.
min-images = 1
"""


def _toml(**values: str | int) -> str:
    """Return lines to go between a template's comments, which tomli-w cannot write."""
    return tomli_w.dumps(values).rstrip("\n")


def nginx_conf(server: ServerFile) -> str:
    """Return the reverse proxy that keeps Flower's control routes away from the sites."""
    temporary = "\n".join(
        f"    {kind}_temp_path run/nginx;"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    return f"""\
# Written from server.toml at every start. Sites reach Flower's node routes and nothing else.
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
        client_max_body_size 16m;  # Flower sends arrays in pieces of 5 MB.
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


def systemd_unit(description: str, folder: Path, fedltf: str, user: str) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'

    return f"""\
# Check the user and the two paths, copy this to /etc/systemd/system, and enable it.
[Unit]
Description={description}
After=network-online.target
Wants=network-online.target

[Service]
User={user}
Environment={quoted(f"FEDLTF={fedltf}")}
ExecStart={quoted(str(folder / "start.sh"))}
Restart=always
RestartSec=10
SuccessExitStatus=130
KillMode=mixed
NoNewPrivileges=true

[Install]
WantedBy=multi-user.target
"""
