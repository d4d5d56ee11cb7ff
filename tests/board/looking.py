"""What the tests of the tab do with it."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.board import serving

expect.set_options(timeout=30_000)
WIDE = {"width": 1440, "height": 1800}


@contextmanager
def watching(browser, board, keys=""):
    """Open the tab, and fail on any script error or any request that leaves the server."""
    page = browser.new_page(viewport=WIDE)
    problems, requested, messages = [], [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requested.append(request.url))
    page.on("console", lambda message: messages.append(message))
    yield serving.open_tab(page, board, keys)
    page.close()
    assert not problems
    ours = [m for m in messages if "lightning_guard/static" in m.location["url"]]
    assert not [message.text for message in ours if message.type == "error"]
    assert not [url for url in requested if not url.startswith((board.url, "data:", "blob:"))]


def choose_run(tab, name):
    tab.select_option("#runs", name)
    expect(tab.locator(".verdict")).to_be_visible()  # until then the last run's panels are hidden


def hover(element, across, down):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    element.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"])
