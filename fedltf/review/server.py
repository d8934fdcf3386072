"""The web app behind the page."""

import secrets
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from fedltf.review.decisions import EXCLUDED, Decisions
from fedltf.review.order import Goal
from fedltf.review.pictures import SIDES, Pictures
from fedltf.review.queues import MOST_CARDS, Json, Queue, View
from fedltf.review.results import Results
from fedltf_core.errors import FedLTFError
from fedltf_core.events import printable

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
