"""Run the TensorBoard tour and save the docs' pictures of the Guard tab.

python -m tests.board.screenshot
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.board import serving

ROOT = Path(__file__).parents[2]
TOUR = ROOT / "examples" / "tensorboard_tour.py"
PICTURES = {"Light": "guard-tab.png", "Dark": "guard-tab-dark.png"}
NARROW = "guard-tab-narrow.png"


def main():
    if serving.find_browser() is None:
        sys.exit(f"No browser on PATH: install one of {', '.join(serving.BROWSERS)}.")
    with tempfile.TemporaryDirectory(prefix="tour") as directory:
        # A copy, so that the picture shows nobody's home directory.
        subprocess.run([sys.executable, shutil.copy(TOUR, directory)], cwd=directory, check=True)
        logs = Path(directory, "lightning_logs")
        with serving.tensorboard(f"--logdir={logs}") as board, serving.chromium() as browser:
            page = browser.new_page(viewport={"width": 1440, "height": 900})
            tab = serving.open_tab(page, board)
            for part in ("#detail .path", "#heat-map canvas", "#memory [data-series=forecast]"):
                tab.wait_for_selector(part)
            for theme, name in PICTURES.items():
                serving.choose_theme(page, theme)
                serving.fit_window(page, tab)
                page.mouse.click(700, 10)  # takes the focus ring off the menu's button
                page.wait_for_timeout(1000)  # and lets its ripple fade
                page.screenshot(path=ROOT / "docs" / "images" / name)
            serving.choose_theme(page, "Light")
            page.set_viewport_size({"width": 390, "height": 900})
            page.wait_for_timeout(1000)  # the charts are drawn again
            serving.fit_window(page, tab)
            tab.frame_element().screenshot(path=ROOT / "docs" / "images" / NARROW)


if __name__ == "__main__":
    main()
