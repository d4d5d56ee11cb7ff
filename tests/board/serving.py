"""A real TensorBoard on loopback, and a real browser to look at it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
PATIENCE_SECONDS = 90


def eventually(condition):
    """Return the first true result of a function that may hit a 404 while data is loading."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(HTTPError):
            if result := condition():
                return result
        time.sleep(0.2)
    raise TimeoutError(f"{condition} stayed false for {PATIENCE_SECONDS} s.")


class Board:
    def __init__(self, url, log):
        self.url, self.log = url, log

    def open(self, route, headers=(), **query):
        opener = build_opener(ProxyHandler({}))
        opener.addheaders = list(headers)
        return opener.open(f"{self.url}data/{route}?{urlencode(query)}")

    def get(self, route, **query):
        with self.open(route, **query) as response:
            return json.load(response)

    def guard(self, route, **query):
        return self.get(f"plugin/lightning_guard/{route}", **query)


@contextmanager
def tensorboard(*flags, prelude="pass"):
    """Run the `tensorboard` command, after some Python of the test's, and yield it as a `Board`."""
    program = f"{prelude}; from tensorboard.main import run_main; run_main()"
    command = [sys.executable, "-c", program, "--host=127.0.0.1", "--port=0"]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "output")
        with log.open("w") as output:
            server = psutil.Popen(
                [*command, "--reload_interval=1", *flags],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | {"TMPDIR": scratch},
            )

        def address():
            assert server.poll() is None, log.read_text()
            return re.search(r"at (http://127\.0\.0\.1:\d+/\S*) ", log.read_text())

        try:
            yield Board(eventually(address)[1], log)
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*server.children(), server]:
                    process.kill()
            server.wait()


def find_browser():
    return next(filter(None, map(shutil.which, BROWSERS)), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=OFFLINE_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


def open_tab(page, board, keys=""):
    """Go to the Guard tab, and return the frame that holds it."""
    page.set_default_timeout(1000 * PATIENCE_SECONDS)
    page.goto(f"{board.url}#lightning_guard{keys}")
    return frame_of(page)


def frame_of(page):
    return page.wait_for_selector("iframe[src*=lightning_guard]").content_frame()


def choose_theme(page, theme):
    """Pick "Light" or "Dark" in TensorBoard's own menu."""
    page.locator("app-header-dark-mode-toggle button").click()
    page.get_by_role("menuitem", name=theme).click()
    page.get_by_role("menu").wait_for(state="detached")


def fit_window(page, tab):
    """Make the window as tall as the tab, for a screenshot."""
    height = tab.evaluate("document.body.offsetHeight") + tab.frame_element().bounding_box()["y"]
    page.set_viewport_size({"width": page.viewport_size["width"], "height": round(height)})
