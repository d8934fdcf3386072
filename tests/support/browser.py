"""Open pages in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PHONE = {"width": 360, "height": 740}


@contextmanager
def chromium():
    program = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    assert program, "These tests need Chromium. On Debian: apt-get install chromium"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):
        yield browser


@contextmanager
def opened_cleanly(file):
    """Yield the page, after checking that it logs nothing, fetches nothing, and fits a phone."""
    with chromium() as browser:
        page, said, fetched = browser.new_page(viewport=PHONE, offline=True), [], []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda what: said.append(str(what)))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())

        assert said == []
        assert [url for url in fetched if not url.startswith("data:")] == [file.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.locator("script, img, marquee").count() == 0
        yield page
