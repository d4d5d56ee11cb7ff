import os

import pytest

from tests.board import serving


@pytest.fixture(scope="module")
def browser():
    if serving.find_browser() is None:
        reason = f"No browser on PATH: install one of {', '.join(serving.BROWSERS)}."
        if os.environ.get("LIGHTNING_GUARD_REQUIRE_BROWSER"):
            pytest.fail(reason)
        pytest.skip(reason)
    with serving.chromium() as browser:
        yield browser
