"""Made-up results to review, and `fedltf review` as a process of its own."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np
import uvicorn

from fedltf.review.decisions import Decisions
from fedltf.review.queues import SpotCheckQueue, SuspectQueue
from fedltf.review.results import Results
from fedltf.review.server import create_app
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.storage.predictions import Predictions

LAPTOP, TABLET = {"width": 1280, "height": 720}, {"width": 768, "height": 1024}


def predictions_of(given, **columns):
    """By default the model agrees with every label, and no image has a file."""
    count = len(given)
    arrays = {
        "given": given,
        "suggested": given,
        "predicted": given,
        "runner_up": [int(label == 0) for label in given],
        "scores": np.zeros(count, np.float32),
        "gaps": np.ones(count, np.float32),
        "held_out": [False] * count,
        "unseen": columns.get("held_out", [False] * count),
        "groups": range(count),
    }
    others = {
        "classes": ["bag", "boot", "trouser"],
        "source": {"type": "folder"},
        "preprocessing": Preprocessing(1, 28),
        "sites": ["north"] * count,
        "paths": [f"{row}.png" for row in range(count)],
        "files": [""] * count,
        "digests": [f"d{row}" for row in range(count)],
    }
    arrays = {name: np.array(columns.pop(name, usual)) for name, usual in arrays.items()}
    return Predictions(**(others | columns), **arrays)


def results_of(images, folder):
    reviews, cache = folder / "reviews.csv", ImageCache(folder / "cache")
    sites, votes = sorted(set(images.sites)), [""] * len(images)
    return Results("run", images, sites, votes, reviews, cache, time.time(), "Train again.")


@contextmanager
def serving(*arguments):
    """Yield the process, and the address that it prints."""
    command = [sys.executable, "-m", "fedltf", "review", *map(str, arguments), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def settled(page):
    """Wait for the page, and then let as much time pass on its clock as a long look takes."""
    page.locator("body[aria-busy=false]").wait_for(state="attached")
    page.evaluate("window.skew += 2500")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(page)


# The page times a look by these two. So tests need not wait, and a slow machine makes no look.
CLOCK = """
window.skew = 0;
performance.now = () => window.skew;
Object.defineProperty(Event.prototype, "timeStamp", {
  get() { return (this.at ??= window.skew); },
});
"""


@contextmanager
def tab(browser, url, viewport=LAPTOP, **options):
    """Yield the page. It must run no name as code, fetch only from the command, and fit."""
    with browser.new_page(viewport=viewport, **options) as page:
        faults, hosts = [], set()
        for kind in ("pageerror", "dialog"):
            page.on(kind, lambda what: faults.append(str(what)))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.add_init_script(CLOCK)
        page.set_default_timeout(10_000)
        page.goto(url)
        yield settled(page)

        assert (faults, hosts - {""}) == ([], {urlsplit(url).netloc})
        assert page.locator("b, i, img[src=x]").count() == 0
        size = "({width: document.body.scrollWidth, height: document.body.scrollHeight})"
        assert page.evaluate(size) == viewport


@contextmanager
def served(results, spot_check=None):
    """Yield the address of the page, served by a thread."""
    config = uvicorn.Config(app_of(results, spot_check), log_level="warning", ws="none")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server, port = uvicorn.Server(config), listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http://127.0.0.1:{port}/?token=secret"
        finally:
            server.should_exit = True
            thread.join()


def app_of(results, spot_check=None):
    decisions = Decisions(results.predictions, results.reviews_file)
    queue = (
        SpotCheckQueue(results, decisions, spot_check)
        if spot_check
        else SuspectQueue(results, decisions)
    )
    return create_app(results, decisions, queue, goal="labels", secret="secret", restart="")


def results_with_files(folder, *files, given=None, **columns):
    found = ImageCache(folder / "cache").inspect(list(map(str, files)))
    digests, given = [found[str(file)].digest for file in files], given or [0] * len(files)
    images = predictions_of(given, files=list(map(str, files)), digests=digests, **columns)
    return results_of(images, folder)
