"""Serve the review page until it is stopped, or export the labels."""

import os
import secrets
import shlex
import socket
import threading
import webbrowser
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from fedltf.display import Display
from fedltf.review.decisions import EXCLUDED, Decisions
from fedltf.review.export import export_labels, with_excluded
from fedltf.review.pictures import SIDES, Pictures
from fedltf.review.queues import MOST_CARDS, Json, Queue, SpotCheckQueue, SuspectQueue, View
from fedltf.review.results import Goal, Results, find_results
from fedltf_core.errors import FedLTFError, SettingsError
from fedltf_core.events import Event, emit, listening, printable
from fedltf_core.names import format_names
from fedltf_core.storage.reviews import reviews_lock

HOST = "127.0.0.1"
_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",  # Or the browser would keep the images on its disk.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Decide(BaseModel):
    """A choice, several, or EXCLUDED for each row."""

    labels: Annotated[
        dict[int, int | Annotated[list[int], Field(min_length=1)]],
        Field(min_length=1, max_length=MOST_CARDS),
    ]


class Undo(BaseModel):
    step: str


def create_app(
    results: Results, decisions: Decisions, queue: Queue, *, goal: Goal, secret: str, restart: str
) -> FastAPI:
    """Every request but those for the page's own files must carry `secret` as its token.

    `restart` is the command that serves this same page again.
    """
    pictures, target = Pictures(results), results.predictions.target
    one_at_a_time = threading.Lock()

    def is_secret(token: str) -> bool:
        return secrets.compare_digest(token.encode(errors="replace"), secret.encode())

    def require_token(token: str = "") -> None:
        if not is_secret(token):
            raise HTTPException(
                403,
                "This address is old or cut short. Open the one that fedltf review last printed.",
            )

    def require_shown(row: int) -> None:
        if row not in queue.rows:
            raise HTTPException(404, "This review has no such image.")

    app, router = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(require_token)])

    @app.get("/")
    def page(token: str = "") -> Response:
        """An old tab gets the empty page too, which then says what to do."""
        return FileResponse(_STATIC / "index.html", 200 if is_secret(token) else 403)

    @router.get("/api/run")
    def run() -> Json:
        return {
            "name": printable(results.name),
            "kind": queue.kind,
            "goal": goal,
            "classes": [printable(name) for name in target.choices],
            "findings": not target.exclusive,
            "sites": [printable(name) for name in queue.sites],
            "next_step": results.next_step,
            "command": printable(results.command),
            "restart": printable(restart),
        }

    @router.post("/api/show")
    def show(view: View) -> Json:
        with one_at_a_time:
            decisions.refresh()
            return queue.show(view)

    @router.post("/api/decide")
    def decide(body: Decide) -> Json:
        for row, label in body.labels.items():
            require_shown(row)
            if not all(EXCLUDED <= x < len(target.choices) for x in np.atleast_1d(label)):
                raise HTTPException(422, "This run has no such class.")
        with one_at_a_time:
            decisions.refresh()
            return {"step": queue.decide(body.labels)}

    @router.post("/api/undo")
    def undo(body: Undo) -> Json:
        with one_at_a_time:
            return {"rows": decisions.undo(body.step)}

    @router.get("/images/{size}/{row}")
    def image(size: Literal["small", "large", "full"], row: int) -> Response:
        require_shown(row)
        content, media_type = pictures.encoded(row // target.questions, SIDES[size])
        return Response(content, media_type=media_type)

    app.include_router(router)
    app.mount("/static", StaticFiles(directory=_STATIC))
    # Another site's page could otherwise point its own name at this address, and read the answers.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    app.middleware("http")(_add_headers)
    app.exception_handler(FedLTFError)(_explain)
    return app


async def _add_headers(
    request: Request, respond: Callable[[Request], Awaitable[Response]]
) -> Response:
    response = await respond(request)
    response.headers.update(_HEADERS)
    return response


def _explain(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": printable(str(error))}, 409)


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
