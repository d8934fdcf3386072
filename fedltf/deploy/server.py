"""Keep a SuperLink on loopback, with nginx in front of it for the sites."""

import re
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

from fedltf.deploy.certificates import days_left
from fedltf.deploy.layout import ServerFolder
from fedltf.deploy.supervising import say, sole_supervisor, stop_gently
from fedltf.deploy.templates import nginx_conf
from fedltf.flower_cli import FlowerCli
from fedltf.processes import is_listening, program, start, stop_processes_of, wait_until_listening
from fedltf_core.errors import RunError, SettingsError

_RENEW_WITHIN_DAYS, _RETRY_SECONDS = 30, 30
_NODE_ID = re.compile(r'"node-id": "?(\d+)')


def serve(folder: Path) -> None:
    """Run the SuperLink and nginx until interrupted, and start both again if either stops."""
    server = ServerFolder.of(folder)
    settings = server.read()
    if not shutil.which(program("nginx")):
        raise SettingsError("nginx is not installed. On Debian or Ubuntu: apt install nginx-light")
    if (days := days_left(server.path / "server.crt")) < 0:
        raise SettingsError("The server's certificate has expired. Run `fedltf deploy renew`.")
    if days < _RENEW_WITHIN_DAYS:
        say(f"The server's certificate expires in {days} days. Run `fedltf deploy renew`.")
    with sole_supervisor(server.path) as (environment, empty):
        if is_listening(settings.control_port):
            raise SettingsError(
                f"Port {settings.control_port} is in use. "
                f"Change control_port in {server.path / 'server.toml'}."
            )
        (server.path / "nginx.conf").write_text(nginx_conf(settings), encoding="utf-8")
        while True:
            _serve_until_a_crash(server, environment, empty)
            stop_processes_of(server.flwr_home)
            say("The SuperLink or nginx has stopped, so both start again. Resume any run.")


def _serve_until_a_crash(server: ServerFolder, environment: dict[str, str], empty: Path) -> None:
    settings, path = server.read(), server.path
    # Without a database: rounds are faster, and all that must last is in run folders and keys/.
    superlink_command = [
        *("flower-superlink", "--host=127.0.0.1", f"--port={settings.control_port}"),
        *(f"--ssl-ca-certfile={server.authority}", f"--ssl-certfile={path / 'server.crt'}"),
        *(f"--ssl-keyfile={path / 'server.key'}", "--enable-supernode-auth"),
        "--disable-runtime-dependency-installation",
    ]
    with ExitStack() as stack:
        stack.callback(stop_gently, superlink := start(superlink_command, environment, empty))
        if not wait_until_listening(settings.control_port, superlink):
            raise RunError("Flower's SuperLink did not start. Its messages are above.")
        control = FlowerCli.create(
            path / "run" / "control", settings.control_port, server.authority
        )
        registry = _NodeRegistry(server, control)
        registry.update()
        nginx_command = ["nginx", "-e", "stderr", "-p", str(path), "-c", str(path / "nginx.conf")]
        stack.callback(stop_gently, nginx := start(nginx_command, environment, empty))
        time.sleep(0.5)
        while nginx.poll() is None and not (path / "run" / "nginx.pid").exists():
            time.sleep(0.1)
        if nginx.poll() is not None:
            raise RunError(f"nginx could not serve {settings.listen}. Its messages are above.")
        say(f"Ready. Sites connect to {settings.address}.")
        while superlink.poll() is None and nginx.poll() is None:
            time.sleep(1)
            registry.update()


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
