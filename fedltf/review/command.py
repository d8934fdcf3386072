"""Serve the page until it is stopped, or export the labels."""

import os
import secrets
import shlex
import socket
import threading
import webbrowser
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import uvicorn

from fedltf.display import Display
from fedltf.review.decisions import Decisions
from fedltf.review.export import export_labels
from fedltf.review.listing import with_excluded
from fedltf.review.order import Goal
from fedltf.review.queues import Queue, SpotCheckQueue, SuspectQueue
from fedltf.review.results import find_results
from fedltf.review.server import HOST, create_app
from fedltf_core.errors import SettingsError
from fedltf_core.events import Event, emit, listening, printable
from fedltf_core.names import format_names
from fedltf_core.storage.reviews import reviews_lock


def export(folder: Path, out: Path, *, overwrite: bool) -> list[str]:
    """Write the corrected label table, and return what to say of it."""
    with Display(quiet=False) as display, listening(display.show_progress):
        return export_labels(find_results(folder), out, overwrite=overwrite)


def serve(folder: Path, *, goal: Goal, spot_check: int | None, port: int, browser: bool) -> None:
    """Return after Ctrl-C or SIGTERM, or at once if a spot check has all its answers."""
    with Display(quiet=False) as display, listening(display.show_progress):
        results = find_results(folder) if spot_check else with_excluded(find_results(folder))
        decisions = Decisions(results.predictions, results.reviews_file)
        if unknown := decisions.unknown_labels():
            text = f"{decisions.file} has labels that are no class: {format_names(unknown)}."
            emit(Event("warning", f"{text} Their images count as not reviewed."))
        queue: Queue
        if spot_check:
            queue = SpotCheckQueue(results, decisions, spot_check)
            if len(queue.rows) < spot_check:
                text = (
                    f"The run can score only {len(queue.rows):,} separate images, so all are drawn."
                )
                remedy = "More images, or a larger data.holdout, would narrow the interval."
                emit(Event("warning", f"{text} {remedy}"))
            if not queue.unanswered.any():
                return _say(queue.summary())
        else:
            queue = SuspectQueue(results, decisions)
            if any(review.kind == "unfinished_check" for review in decisions.by_image.values()):
                text = "A spot check is unfinished, and this page may show its hidden labels."
                emit(Event("warning", f"{text} To finish it first, add --spot-check again."))
        with reviews_lock(decisions.file):  # A folder that cannot be written is refused now.
            secret = secrets.token_urlsafe(24)
        option = ["--spot-check", str(spot_check)] if spot_check else []
        restart = shlex.join(["fedltf", "review", str(folder.resolve()), *option])
        app = create_app(results, decisions, queue, goal=goal, secret=secret, restart=restart)
    config = uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=2)
    with _listener(port) as listener, suppress(KeyboardInterrupt):
        url = f"http://{HOST}:{listener.getsockname()[1]}/?token={secret}"
        _say([f"Open {url}", f"Each decision is saved in {decisions.file}. Stop with Ctrl-C."])
        if browser:  # In a thread, since a browser in the terminal would not return.
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        uvicorn.Server(config).run([listener])
    decisions.refresh()
    advice = [f"{results.next_step} {results.command}".strip()] if decisions.by_image else []
    _say(["", *queue.summary(), *advice])


def _listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise SettingsError(
            f"--port {port} cannot be used ({os.strerror(error.errno or 0)}). Name another, or "
            "leave the option out to get a free one."
        ) from error
    # Connections inherit this. Without it, each small reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _say(lines: Iterable[str]) -> None:
    print(printable("\n".join(lines)), flush=True)
