"""Run on a deployment's SuperLink, which is on this machine, and on its sites, which are not."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from fedltf.deploy.layout import ServerFolder
from fedltf.flower_cli import FlowerCli
from fedltf.processes import is_listening
from fedltf.runtimes.staging import stage_app
from fedltf.runtimes.submission import Submission, recording_failure
from fedltf_core.errors import RunError, SettingsError
from fedltf_core.settings.schema import Settings
from server_app.records.run_folder import RunFolder, refuse_used_folder
from server_app.records.run_lock import holder_of


def run(settings: Settings, run_config: Mapping[str, str]) -> None:
    """Submit the run to the running server, and stop it there if it is interrupted here."""
    if settings.deployment is None:
        raise SettingsError(
            f"{settings.output_dir} was submitted with `flwr run`. Go on in the same way, with "
            f"--run-config 'resume=\"{settings.output_dir}\"'."
        )
    server, folder = ServerFolder.of(settings.deployment), RunFolder(settings.output_dir)
    if not settings.resumed:
        refuse_used_folder(folder.path)
    if not is_listening(port := server.read().control_port):
        raise RunError(
            f"The server is not running on this machine. Start {server.path / 'start.sh'}"
        )
    if not (sites := list(server.keys())):
        raise SettingsError(f"{settings.deployment} has no site. Add one with `fedltf deploy add`.")
    added = {
        "events": "encoded",
        "deployment": str(settings.deployment),
        "sites": json.dumps(sites),
    }
    with recording_failure(folder), tempfile.TemporaryDirectory(prefix="fedltf-") as scratch:
        control = FlowerCli.create(Path(scratch, "flwr-home"), port, server.authority)
        submission = Submission(control, folder)
        try:
            submission.follow(stage_app(Path(scratch, "fedltf"), settings, {**run_config, **added}))
        except (KeyboardInterrupt, RunError):
            _stop(submission, control, server, folder)
            raise


def _stop(
    submission: Submission, control: FlowerCli, server: ServerFolder, folder: RunFolder
) -> None:
    """Leave no ServerApp behind. One can outlive both `flwr stop` and its SuperLink."""
    if holder := holder_of(folder.path):
        with suppress(psutil.Error):
            process = psutil.Process(holder)
            if process.environ().get("FLWR_HOME") == str(server.flwr_home):
                process.kill()
                process.wait(10)
    if submission.run_id:
        control.output_of("stop", submission.run_id, timeout=15)
