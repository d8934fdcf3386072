"""A process that trains a sweep's runs, one for each line of its input, and ends with that input.

So a run that crashes takes only this process, and a sweep that is killed leaves nothing running.
"""

import json
import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from fedltf_core.errors import FedLTFError, SettingsError
from fedltf_core.events import Event, emit, listening, print_encoded

FREE = Event("note", "The worker is free.")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The sweep hears Ctrl-C, and closes our input.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    requests: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        # Not sys.stdin, whose lock this thread would still hold at exit.
        with open(os.dup(0), encoding="utf-8") as lines:
            for line in lines:
                requests.put(line)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=listen, daemon=True).start()
    with listening(print_encoded):
        while True:
            request = json.loads(requests.get())
            try:
                _train_run(request)
            except FedLTFError as error:
                emit(Event("failure", str(error), exit_code=error.exit_code))
            except Exception as error:
                traceback.print_exc()
                emit(Event("failure", repr(error), exit_code=1))
            emit(FREE)


def _train_run(request: dict[str, Any]) -> None:
    """Start, resume or only redraw a run, and then apply its evaluation protocol."""
    from fedltf.compare.grid import content_of
    from fedltf.compare.runs import EVALUATION_FILE, evaluation_fingerprint
    from fedltf.runtimes import run_in
    from fedltf.saved_model.evaluate import evaluate
    from fedltf_core.settings.resolve import resolve_settings, resumed_settings
    from fedltf_core.storage.files import write_json
    from server_app.records.run_folder import RunFolder
    from server_app.report.run_report import draw_again, lacks_report

    folder = RunFolder(Path(request["folder"]))
    if not folder.holds_a_run:
        overrides = [*request["overrides"], f"output_dir={folder.path}"]
        settings = resolve_settings(overrides, base_dir=Path.cwd())
        if content_of(settings) != request["settings"]:
            raise SettingsError("Its method's files have changed since the sweep began.")
        run_in(settings, overrides)
    elif (folder.read_summary() or {}).get("status") != "completed":
        run_in(resumed_settings(folder.read_settings(), [], folder.path), [])
    elif lacks_report(folder):
        with suppress(Exception):  # The run keeps its score; `fedltf report` shows the cause.
            draw_again(folder)
    if request["protocol"]:
        began = time.monotonic()
        scores = evaluate(folder.path, request["protocol_overrides"], request["protocol"])
        about = {"seconds": round(time.monotonic() - began, 2), "code": evaluation_fingerprint()}
        write_json(folder.path / EVALUATION_FILE, scores | about)


if __name__ == "__main__":
    try:
        main()
    except (KeyboardInterrupt, BrokenPipeError):
        os._exit(0)
