"""How quick the review page is with 100,000 images and 1,000 classes, in Chromium.

The page reads only what a run leaves at a site, so that is made up and nothing is trained. Every
image is a JPEG file of 640 by 480 pixels. A quarter are reviewed already.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil
from PIL import Image
from playwright.sync_api import Page, sync_playwright

from benchmarks.measure import machine, verdict
from fedltf.deploy.toml_files import SiteFile
from fedltf_core.data.public.sample import read_sample
from fedltf_core.data.user_data.cache import FileInfo, ImageCache
from fedltf_core.images.preprocessing import Preprocessing
from fedltf_core.storage.predictions import Predictions
from fedltf_core.storage.reviews import REVIEWS_FILE, Review, now, read_reviews, write_reviews

IMAGES, CLASSES = 100_000, 1_000

# From the key to the first frame in which the page is ready for the next.
_TIMER = """
addEventListener("keydown", (event) => {
  window.took = new Promise((done) => {
    const poll = () => document.body.ariaBusy === "true"
      ? requestAnimationFrame(poll) : done(performance.now() - event.timeStamp);
    requestAnimationFrame(poll);
  });
}, true);
"""


def write_site(folder: Path) -> None:
    sample, generator = read_sample().train.images[np.arange(200)], np.random.default_rng(0)
    (images := folder / "images").mkdir(parents=True)
    paths = [f"IMG_{row:06}.jpg" for row in range(IMAGES)]
    files = [str(images / path) for path in paths]
    for pixels, file in zip(sample, files, strict=False):
        Image.fromarray(pixels[0]).convert("RGB").resize((640, 480)).save(file, quality=70)
    for row in range(len(sample), IMAGES):
        # Bytes after the end of a JPEG make each file another, and leave its picture as it is.
        Path(files[row]).write_bytes(Path(files[row % len(sample)]).read_bytes() + b"%d" % row)
    found = ImageCache(folder / "work/cache").inspect(files)
    digests = [info.digest for file in files if isinstance(info := found[file], FileInfo)]
    classes = [f"class {number:03}" for number in range(CLASSES)]
    given, others = generator.integers(CLASSES, size=(2, IMAGES))
    scores, gaps = generator.beta(0.3, 0.6, (2, IMAGES)).astype(np.float32)
    suggested = np.where(scores > 0.5, others, given)
    Predictions(
        classes=classes,
        source={"type": "folder", "path": str(images)},
        preprocessing=Preprocessing(3, 224),
        sites=["north"] * IMAGES,
        paths=paths,
        files=files,
        digests=digests,
        given=given,
        suggested=suggested,
        predicted=suggested,
        runner_up=(suggested + 1) % CLASSES,
        scores=scores,
        gaps=gaps,
        held_out=(held_out := generator.random(IMAGES) < 0.1),
        unseen=held_out,
        groups=np.arange(IMAGES),
    ).save(run := folder / "work/runs/made-up")
    (run / "suspects.csv").touch()
    (folder / "site.toml").write_text(SiteFile(server="localhost:1", site="north").text())
    rows = range(0, IMAGES, 4)
    write_reviews(
        folder / REVIEWS_FILE,
        (Review(paths[r], classes[given[r]], "keep", "suspect", digests[r], now()) for r in rows),
    )


def milliseconds(page: Page, keys: Sequence[str], repeats: int, pause: int = 400) -> list[float]:
    """Press the keys in turn, at a quick reviewer's pace, and time the last of them."""
    times = []
    for _ in range(repeats):
        for key in keys:
            page.wait_for_timeout(pause)
            page.keyboard.press(key)
            took = page.evaluate("window.took")
        times.append(took)
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder, with 2 GB free")
    site = parser.parse_args().out.resolve()
    print(machine(), flush=True)
    if not (site / REVIEWS_FILE).exists():
        write_site(site)
    rows_before = len(read_reviews(site / REVIEWS_FILE))
    command = [sys.executable, "-m", "fedltf", "review", str(site), "--no-browser"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process,
    ):
        try:
            started = time.monotonic()
            assert process.stdout is not None
            url, printed = process.stdout.readline().split()[-1], time.monotonic()
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.add_init_script(_TIMER)
            page.goto(url)
            page.locator("body[aria-busy=false]").wait_for()
            opened = time.monotonic() - printed
            times = {
                "a decision": milliseconds(page, ["a"], 100),
                "an undo": milliseconds(page, ["u"], 30),
                "a letter of a class": milliseconds(page, ["Escape", "c", "1"], 20),
            }
            milliseconds(page, ["Escape", "g"], 1)
            times[f"a grid of {page.locator('.tile').count()}"] = milliseconds(
                page, ["Enter"], 15, 1700
            )
            megabytes = psutil.Process(process.pid).memory_info().rss / 1e6
        finally:
            process.send_signal(signal.SIGTERM)
    print(f"The address after {printed - started:.1f} s, the first image {opened:.1f} s later")
    print(f"{megabytes:.0f} MB resident; load average {os.getloadavg()[0]:.1f}")
    for name, each in times.items():
        print(
            f"{name}: median {np.median(each):.0f} ms, 95% within {np.quantile(each, 0.95):.0f} ms"
        )
    *single, grid = (float(np.median(each)) for each in times.values())
    return verdict(
        {
            "the first image within 15 s of the command": printed - started + opened < 15,
            "every key was saved": len(read_reviews(site / REVIEWS_FILE)) - rows_before == 355,
            "a key within 100 ms at the median": max(single) < 100,
            "a grid within 500 ms at the median": grid < 500,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
