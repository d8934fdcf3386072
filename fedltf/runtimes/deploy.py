"""Run on a deployment's SuperLink, which is on this machine, and on its sites, which are not."""

import json
import signal
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from fedltf.deploy.layout import ServerFolder
from fedltf.deploy.submitted import SubmittedRun
from fedltf.processes import FlowerCli, is_listening
from fedltf.runtimes.submission import ServerStoppedError, Submission, stage_app
from fedltf_core.errors import RunError, SettingsError
from fedltf_core.events import DRY_RUN_ENDED, Event, emit, error_from, listening, print_plain
from fedltf_core.settings.privacy import refuse_optional_sites
from fedltf_core.settings.schema import Settings
from server_app.records.run_status import refuse_used_folder


def run(settings: Settings, run_config: Mapping[str, str]) -> None:
    """Submit the run and show its log. Ctrl-C stops the run, but a closed terminal does not."""
    submitted, failure = submit(settings, run_config), None
    if (
        settings.federation.patience
        and signal.getsignal(signal.SIGTERM) is signal.default_int_handler
    ):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A shutdown must not stop the run.
    try:
        for event in submitted.events(follow=True):
            if event.kind == "failure":
                failure = event
            else:
                emit(event)
    except KeyboardInterrupt:
        submitted.stop()
        raise
    outcome = submitted.record.get("outcome")
    if outcome == "interrupted":  # By `deploy stop`.
        raise KeyboardInterrupt
    if outcome != "completed":
        unfollowed = f"The process that follows the run has ended. Its log is {submitted.log}."
        raise error_from(failure) if failure else RunError(unfollowed)


def submit(settings: Settings, run_config: Mapping[str, str]) -> SubmittedRun:
    """Hand the run to the running server, and return at once."""
    server, config = _for_the_server(settings, run_config)
    folder = str(settings.output_dir)
    for earlier in SubmittedRun.all_of(server):
        if earlier.record["folder"] == folder and not earlier.record.get("outcome"):
            if earlier.is_followed:
                raise SettingsError(
                    f"{folder} is in use by a run that is still going. Wait for it to end, or "
                    "stop it with `fedltf deploy stop`."
                )
            earlier.stop()  # Else a restart of the server would take it up too.
    submitted = SubmittedRun.create(server)
    stage_app(submitted.app, settings, config)
    submitted.update(folder=folder, run_config=config, patient=bool(settings.federation.patience))
    submitted.launch()
    return submitted


def show_plan(settings: Settings, run_config: Mapping[str, str]) -> None:
    """Have the server print the run's plan. That is no run, so it is followed from here."""
    server, config = _for_the_server(settings, run_config)
    said = [""]

    def show(event: Event) -> None:
        said.append(event.text)
        print_plain(event)

    with TemporaryDirectory(dir=server.path / "run") as scratch, listening(show):
        app = stage_app(Path(scratch, "fedltf"), settings, config | {"dry-run": "true"})
        control = FlowerCli.create(
            Path(scratch, "home"), server.read().control_port, server.authority
        )
        try:
            Submission(control, settings.output_dir).follow(app)
        except ServerStoppedError:  # It has completed no run.
            if not said[-1].endswith(DRY_RUN_ENDED):
                raise


def _for_the_server(
    settings: Settings, run_config: Mapping[str, str]
) -> tuple[ServerFolder, dict[str, str]]:
    """Check that the run can be submitted, and complete its run config."""
    if settings.deployment is None:
        raise SettingsError(
            f"{settings.output_dir} was submitted with `flwr run`. Go on in the same way, with "
            f"--run-config 'resume=\"{settings.output_dir}\"'."
        )
    server = ServerFolder.of(settings.deployment)
    if not (sites := list(server.keys())):
        raise SettingsError(f"{settings.deployment} has no site. Add one with `fedltf deploy add`.")
    if not settings.resumed:
        refuse_used_folder(settings.output_dir)
        refuse_optional_sites(settings, len(sites))
    if not is_listening(server.read().control_port):
        raise RunError(
            f"The server is not running on this machine. Start {server.path / 'start.sh'}"
        )
    ours = {"events": "encoded", "deployment": str(settings.deployment), "sites": json.dumps(sites)}
    return server, {**run_config, **ours}
