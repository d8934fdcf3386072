"""Submit a deployed run and follow it, with no terminal. Submit it again if the server restarts."""

import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from fedltf.deploy.submitted import SubmittedRun
from fedltf.processes import FlowerCli, is_listening
from fedltf.runtimes.submission import ServerStoppedError, Submission, restage_app, write_run_config
from fedltf_core.errors import FedLTFError, RunError
from fedltf_core.events import Event, failure_event, format_duration, listening, print_encoded
from server_app.records.run_status import holder_of, holds_a_run, status_of

_LONGEST_SILENCE_SECONDS = 25
_CUT_OFF = ServerStoppedError.cause


class _Log:
    """Writes the events, and breaks any silence with what was last being done."""

    def __init__(self) -> None:
        self._lock, self._spoke_at = threading.Lock(), time.monotonic()
        self.doing("Starting")

    def write(self, event: Event) -> None:
        with self._lock:
            print_encoded(event)
        if event.kind != "tick":
            self._spoke_at = time.monotonic()
        elif not self._doing.endswith(event.text):
            self.doing(f"At work: {event.text}")

    def doing(self, text: str) -> None:
        self._doing, self._since = text, time.monotonic()

    def break_silence(self) -> None:
        if (now := time.monotonic()) - self._spoke_at > _LONGEST_SILENCE_SECONDS:
            self.write(
                Event("note", f"{self._doing}, for {format_duration(now - self._since)} now.")
            )


class _Follower:
    def __init__(self, run: SubmittedRun) -> None:
        self._run, self._server, self._log = run, run.server, _Log()
        self._folder = Path(run.record["folder"])

    def see_through(self) -> str:
        """Return the run's outcome."""
        run = self._run
        try:
            while not run.stop_request.exists():
                if "server_start" in run.record:
                    self._clear_up("failed", _CUT_OFF)
                    if not run.record["patient"]:
                        raise RunError(f"{_CUT_OFF} Start it again.")
                    self._await_server()
                if not run.stop_request.exists() and self._submit():
                    return "completed"
        except FedLTFError as error:
            self._clear_up(
                "failed", _CUT_OFF if isinstance(error, ServerStoppedError) else str(error)
            )
            self._log.write(failure_event(error))
            return "failed"
        self._clear_up("interrupted", None)
        self._log.write(Event("note", "The run was stopped."))
        return "interrupted"

    def _submit(self) -> bool:
        """Return whether the run completed, and False if it was stopped or cut off."""
        run, config = self._run, self._run.record["run_config"]
        if "server_start" in run.record and "resume" not in config and holds_a_run(self._folder):
            config |= {"resume": str(self._folder), "overrides": ""}
        if "server_start" in run.record:  # The restart may have been for an upgrade.
            restage_app(run.app)
        write_run_config(run.app, config)
        run.update(server_start=self._server.start_id, flower_run=None)
        submission = Submission(self._control(), self._folder)

        def follow() -> None:
            with listening(self._log.write):
                submission.follow(run.app)

        def is_cut_off() -> bool:
            current, began = self._server.start_id, run.record["server_start"]
            if current and not began:  # It was submitted while the server was starting.
                run.update(server_start=(began := current))
            return current != began or not self._is_server_up()

        with ThreadPoolExecutor(1) as thread:
            ending, noted = thread.submit(follow), None
            while not wait([ending], 0.5).done:
                self._log.break_silence()
                if submission.run_id != noted:
                    run.update(flower_run=(noted := submission.run_id))
                # Without its id, the run could not be stopped.
                if (noted and run.stop_request.exists()) or (is_cut_off() and is_cut_off()):
                    submission.stop_following()
        try:
            ending.result()
        except ServerStoppedError:
            time.sleep(0 if run.stop_request.exists() else 3)  # The ServerApp may end first.
            if run.stop_request.exists() or is_cut_off():
                return False
            raise
        return True

    def _await_server(self) -> None:
        self._log.doing("Waiting for the server")
        self._log.write(Event("note", "The server has stopped. The run goes on when it is back."))
        while not self._run.stop_request.exists():
            if self._server.start_id and self._is_server_up():
                self._log.doing("Starting again")
                return
            self._log.break_silence()
            time.sleep(0.5)

    def _is_server_up(self) -> bool:
        return is_listening(self._server.read().control_port)

    def _control(self) -> FlowerCli:
        port = self._server.read().control_port
        return FlowerCli.create(self._run.path / "flwr-home", port, self._server.authority)

    def _clear_up(self, status: str, error: str | None) -> None:
        """Leave no ServerApp behind. One can outlive both `flwr stop` and its SuperLink."""
        record = self._run.record
        flower_run = record.get("flower_run")
        if flower_run and self._is_ours(holder := holder_of(self._folder)):
            with suppress(psutil.Error):
                (process := psutil.Process(holder)).kill()
                process.wait(10)
        if flower_run and record["server_start"] == self._server.start_id and self._is_server_up():
            self._control().output_of("stop", flower_run, timeout=15)
        if status_of(self._folder) == "running":
            from server_app.records.run_folder import RunFolder  # It loads PyTorch.

            RunFolder(self._folder).mark_ended(status, error)

    def _is_ours(self, holder: int | None) -> bool:
        """Another submission may have taken the folder, and this one been refused for that."""
        others = (run for run in SubmittedRun.all_of(self._server) if run != self._run)
        if not holder or any(
            run.record["folder"] == str(self._folder) and run.is_followed for run in others
        ):
            return False
        try:
            return psutil.Process(holder).environ().get("FLWR_HOME") == str(self._server.flwr_home)
        except psutil.Error:
            return False


def main(run: SubmittedRun) -> None:
    """Follow the run, and record its outcome.

    A signal ends this process and leaves the run open, since a shutdown sends one too.
    """
    run.update(outcome=_Follower(run).see_through())
    for folder in (run.app, run.path / "flwr-home"):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(SubmittedRun(Path(sys.argv[1])))
