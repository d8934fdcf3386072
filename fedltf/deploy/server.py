"""Keep a SuperLink on loopback, with nginx in front of it for the sites."""

import itertools
import os
import re
import shutil
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from fedltf.deploy import flower_programs
from fedltf.deploy.layout import ServerFolder, read_state, write_state
from fedltf.deploy.setup import days_left, require_local_trial
from fedltf.deploy.submitted import SubmittedRun
from fedltf.deploy.supervising import say, sole_supervisor, stop_gently
from fedltf.deploy.toml_files import keep_this_start, nginx_conf
from fedltf.processes import (
    FlowerCli,
    is_listening,
    program,
    start,
    stop_processes_of,
    wait_until_listening,
)
from fedltf_core.errors import RunError, SettingsError
from fedltf_core.wire.flower_internals import last_heartbeats

_RENEW_WITHIN_DAYS, _RETRY_SECONDS, _NOTE_SITES_SECONDS = 30, 30, 10
_NODE_ID = re.compile(r'"node-id": "?(\d+)')


def serve(folder: Path) -> None:
    """Run the SuperLink and nginx until interrupted, and start both again if either stops."""
    server = ServerFolder.of(folder)
    settings = server.read()
    require_local_trial(settings)
    if not shutil.which(program("nginx")):
        raise SettingsError("nginx is not installed. On Debian or Ubuntu: apt install nginx-light")
    if (days := days_left(server.path / "server.crt")) < 0:
        raise SettingsError("The server's certificate has expired. Run `fedltf deploy renew`.")
    if days < _RENEW_WITHIN_DAYS:
        say(f"The server's certificate expires in {days} days. Run `fedltf deploy renew`.")
    with sole_supervisor(server.path) as (environment, empty):
        keep_this_start("server", server.path)
        os.environ["no_proxy"] = environment["no_proxy"]  # For our own calls on loopback.
        if is_listening(settings.control_port):
            raise SettingsError(
                f"Port {settings.control_port} is in use. "
                f"Change control_port in {server.path / 'server.toml'}."
            )
        (server.path / "nginx.conf").write_text(nginx_conf(settings), encoding="utf-8")
        while True:
            _serve_until_a_crash(server, environment, empty)
            stop_processes_of(server.flwr_home)
            say("The SuperLink or nginx has stopped, so both start again.")


def _serve_until_a_crash(server: ServerFolder, environment: dict[str, str], empty: Path) -> None:
    settings, path = server.read(), server.path
    # Without a database: rounds are faster, and all that must last is in run folders and keys/.
    superlink_command = [
        *(sys.executable, "-m", flower_programs.__name__, "superlink"),
        *("--host=127.0.0.1", f"--port={settings.control_port}"),
        *(f"--ssl-ca-certfile={server.authority}", f"--ssl-certfile={path / 'server.crt'}"),
        *(f"--ssl-keyfile={path / 'server.key'}", "--enable-supernode-auth"),
        "--disable-runtime-dependency-installation",
    ]
    for stale in (server.start_file, path / "run" / "nginx.pid"):
        stale.unlink(missing_ok=True)
    shutil.rmtree(server.flwr_home / "apps", ignore_errors=True)  # Those of runs that were cut off.
    with ExitStack() as stack:
        stack.callback(stop_gently, superlink := start(superlink_command, environment, empty))
        if not wait_until_listening(settings.control_port, superlink):
            raise RunError("Flower's SuperLink did not start. Its messages are above.")
        control = FlowerCli.create(
            path / "run" / "control", settings.control_port, server.authority
        )
        registry = _NodeRegistry(server, control)
        registry.update()
        nginx_command = ["nginx", "-p", str(path), "-c", str(path / "nginx.conf")]
        stack.callback(stop_gently, nginx := start(nginx_command, environment, empty))
        time.sleep(0.5)
        while nginx.poll() is None and not (path / "run" / "nginx.pid").exists():
            time.sleep(0.1)
        if nginx.poll() is not None:
            raise RunError(f"nginx could not serve {settings.listen}. Its messages are above.")
        write_state(server.start_file, id=uuid.uuid4().hex)
        stack.callback(server.start_file.unlink, missing_ok=True)  # Before any process is stopped.
        for run in SubmittedRun.all_of(server):
            if not run.record.get("outcome"):
                run.launch()
        say(f"Ready. Sites connect to {settings.address}.")
        for second in itertools.count():
            if superlink.poll() is not None or nginx.poll() is not None:
                return
            time.sleep(1)
            registry.update()
            if second % _NOTE_SITES_SECONDS == 2:
                _note_sites(server, settings.control_port)


def _note_sites(server: ServerFolder, port: int) -> None:
    """Keep when each site was last seen, which the SuperLink forgets at a restart."""
    with suppress(httpx.HTTPError, OSError):
        earlier = read_state(server.sites_file).get("sites", {})
        sites = {name: {**each, "online": False} for name, each in earlier.items()}
        for name, (online, seen) in last_heartbeats(port, server.authority).items():
            before = sites.get(name, {}).get("last_seen", 0)
            sites[name] = {"online": online, "last_seen": max(seen, before)}
        if sites != earlier:
            write_state(server.sites_file, sites=sites)


class _NodeRegistry:
    """Keeps the SuperLink's nodes the same as the files in keys/."""

    def __init__(self, server: ServerFolder, control: FlowerCli) -> None:
        self._server, self._control = server, control
        self._nodes: dict[tuple[str, bytes], str] = {}
        self._next_try: dict[tuple[str, bytes], float] = {}

    def update(self) -> None:
        files = self._server.keys()
        try:
            present = {(name, file.read_bytes()) for name, file in files.items()}
        except OSError:  # One is being replaced.
            return
        for key in self._nodes.keys() - present:
            self._control.output_of("supernode", "unregister", self._nodes.pop(key))
            say(f"Removed the site {key[0]}.")
        for name, content in sorted(present - self._nodes.keys()):
            if time.monotonic() < self._next_try.get((name, content), 0):
                continue
            answer = self._control.output_of(
                "supernode", "register", str(files[name]), f"--name={name}", "--format=json"
            )
            if found := _NODE_ID.search(answer):
                self._nodes[name, content] = found[1]
                say(f"Registered the site {name}.")
            else:
                self._next_try[name, content] = time.monotonic() + _RETRY_SECONDS
                say(f"{files[name]} was not registered, and will be tried again: {answer}")
