"""Made-up results to review, and `fedltf review` as a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np

from fedltf.review.results import Results
from fedltf_core.data.user_data.cache import ImageCache
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.storage.predictions import Predictions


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
    return Results("run", images, [""] * len(images), reviews, cache, time.time(), "Train again.")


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
    page.locator("body[aria-busy=false]").wait_for()
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settled(page)
