"""The Guard tab with 100,000 steps and 1,000 layers: cost per step, file size and drawing time.

    python benchmarks/board.py

The peer is the usual way to watch layers: one TensorBoard scalar for each, every 50 steps.
Needs Chromium.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

sys.path.insert(0, str(Path(__file__).parents[1]))

from lightning_guard.board import heat_map_writer
from tests.board import serving, staging

STEPS, LAYERS, PEER_INTERVAL, PEER_ROUNDS = 100_000, 1000, 50, 10
NAMES = tuple(f"blocks.{n}.{kind}" for n in range(LAYERS) for kind in ("weight", "bias"))
NORMS = np.random.default_rng(0).lognormal(size=(64, len(NAMES))).tolist()

# From the change of the selector to the first frame that shows the heat map.
SWITCH_RUN = """async name => {
    const frame = () => new Promise(requestAnimationFrame);
    const runs = document.querySelector("#runs"), began = performance.now();
    runs.value = name;
    runs.dispatchEvent(new Event("change"));
    while (document.querySelector(".waiting")) await frame();
    await frame();
    return performance.now() - began;
}"""


def event_megabytes(directory):
    return sum(path.stat().st_size for path in directory.glob("events.*")) / 1e6


def record_ours(root):
    def write(outputs, trainer):
        history, began = heat_map_writer.LayerHistory(outputs), time.process_time()
        for step in range(STEPS):
            history.add(step, NAMES, NORMS[step % len(NORMS)])
        history.write()
        outputs.flush()
        seconds.append(time.process_time() - began)

    seconds = []
    heat_map_writer.REFRESH_SECONDS = 0  # as in a run of slow steps, which refreshes the most
    staging.stage(root, "large", write)
    return seconds[0], event_megabytes(root / "large")


def record_peer(directory):
    """Log a few rounds, and scale them up to the whole run."""
    began = time.process_time()
    with SummaryWriter(directory) as writer:
        for step in range(PEER_ROUNDS):
            for name, norm in zip(NAMES[::2], NORMS[step], strict=False):
                writer.add_scalar(name, norm, step)
    scale = STEPS / PEER_INTERVAL / PEER_ROUNDS
    return scale * (time.process_time() - began), scale * event_megabytes(directory)


def drawing_milliseconds(root):
    staging.stage(root, "empty", staging.nothing)
    with serving.tensorboard(f"--logdir={root}") as board, serving.chromium() as browser:
        serving.eventually(lambda: (board.guard("layers", name="large") or {}).get("names"))
        tab = serving.open_tab(browser.new_page(), board)
        tab.select_option("#runs", "large")
        tab.wait_for_selector("canvas")
        rounds = [[tab.evaluate(SWITCH_RUN, run) for run in ("empty", "large")] for _ in range(7)]
    return map(statistics.median, zip(*rounds, strict=True))


def main():
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        results = {"Guard tab": record_ours(Path(ours)), "scalars": record_peer(Path(theirs))}
        empty, large = drawing_milliseconds(Path(ours))
    for name, (seconds, megabytes) in results.items():
        print(f"{name:<10} {1e6 * seconds / STEPS:7.0f} us a step {megabytes:7.1f} MB of events")
    print(f"Choosing the run draws it in {large:.0f} ms; an empty run takes {empty:.0f} ms.")


if __name__ == "__main__":
    main()
