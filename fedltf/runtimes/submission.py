"""Lay the app out for Flower, submit it to a SuperLink, and learn how it really ended."""

import re
import shutil
import subprocess
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import tomli_w

from fedltf.processes import FlowerCli
from fedltf_core import __version__
from fedltf_core.errors import RunError
from fedltf_core.events import decode_event, emit, error_from
from fedltf_core.fingerprint import CODE_ROOT
from fedltf_core.settings.catalogue import CONF_DIR
from fedltf_core.settings.plugin_code import bundled_file, code_file
from fedltf_core.settings.schema import Settings
from server_app.records.run_status import status_of

# The top-level folders of Flower's bundle, and where each is found here.
BUNDLED = {
    **{package: CODE_ROOT / package for package in ("server_app", "client_app", "fedltf_core")},
    "conf": CONF_DIR,
}
_STARTED = re.compile(r"started run (\d+)")


def stage_app(folder: Path, settings: Settings, run_config: Mapping[str, str]) -> Path:
    """Write the app with the run config as its defaults, which spares it any shell quoting."""
    _copy_packages(folder)
    for phase in settings.phases.values():
        if phase.code_name:
            file = code_file(phase.code_name, settings.config_dir)
            bundled_file(folder / "conf", phase.code_name).write_bytes(file.read_bytes())
    write_run_config(folder, run_config)
    return folder


def restage_app(folder: Path) -> None:
    """Put what is installed now into a staged app, and keep the user's method files."""
    methods = (folder / "conf" / "method").glob(bundled_file(folder, "*").name)
    kept = {file: file.read_bytes() for file in methods}
    shutil.rmtree(folder)
    _copy_packages(folder)
    for file, source in kept.items():
        file.write_bytes(source)


def _copy_packages(folder: Path) -> None:
    for name, source in BUNDLED.items():
        shutil.copytree(source, folder / name, ignore=_left_out)
    for each in folder.glob("**/"):
        each.chmod(0o700)  # An installed package may be read-only.


def write_run_config(folder: Path, run_config: Mapping[str, str]) -> None:
    project = {"name": "fedltf", "version": __version__, "description": "FedLTF", "license": "MIT"}
    app = {
        "publisher": "fedltf",
        "components": {"serverapp": "server_app.app:app", "clientapp": "client_app.app:app"},
        "config": dict(run_config),
    }
    pyproject = tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}})
    (folder / "pyproject.toml").write_text(pyproject, encoding="utf-8")


def _left_out(parent: str, names: list[str]) -> list[str]:
    """A wheel has conf/ inside fedltf_core, where it would hide the bundle's top-level one."""
    return [name for name in names if name == "__pycache__" or Path(parent, name) == CONF_DIR]


class ServerStoppedError(RunError):
    """The ServerApp ended without saying why, so the message ends with Flower's log."""

    cause = "The server stopped before the run was done."

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log

    def __str__(self) -> str:
        return f"{self.cause} Flower's log ends:\n{self.log}"


class Submission:
    """One `flwr run`. `run_id` is Flower's, once its log has named it."""

    def __init__(self, control: FlowerCli, folder: Path) -> None:
        self._stream: subprocess.Popen[str] | None = None
        self.run_id: str | None = None
        self._control, self._folder = control, folder

    def follow(self, app: Path, *options: str) -> None:
        """Submit the app and emit its events until it ends. Raise unless it completed."""
        failure = None
        log_tail: deque[str] = deque(maxlen=12)
        with self._control.start("run", str(app), "--stream", *options) as stream:
            self._stream = stream
            assert stream.stdout is not None
            try:
                for line in stream.stdout:
                    if (event := decode_event(line)) is None:
                        log_tail.append(line)
                        if started := _STARTED.search(line):
                            self.run_id = started[1]
                    elif event.kind == "failure":
                        failure = event
                    else:
                        emit(event)
            finally:
                stream.kill()
        # `flwr run` exits 0 even when the run fails, so its status says nothing.
        if failure:
            raise error_from(failure)
        if status_of(self._folder) != "completed":
            raise ServerStoppedError("".join(log_tail).rstrip())

    def stop_following(self) -> None:
        """Make `follow` end, from another thread. The run itself goes on."""
        if self._stream:
            self._stream.kill()
