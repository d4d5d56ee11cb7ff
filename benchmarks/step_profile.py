"""Where `Guard()` spends its share of a step, once a run has settled (Linux).

    python benchmarks/step_profile.py [WORKLOAD ...] [--seconds 90]

A timer samples the stack, since a tracing profiler would make our many short calls look costlier
than torch's few long ones. Each part's time is given as a share of the time outside all parts.
"""

import argparse
import itertools
import signal
import tempfile
import time
from collections import Counter

import lightning as L
import torch
from overhead import steady_the_process
from workloads import WORKLOADS, Classifier, bare_trainer, be_quiet

from lightning_guard import Guard

FIRST_STEP = 100
TICK = 0.0031  # seconds; not round, so that it does not keep time with a step
# A sample belongs to the first part whose module or function is among our innermost frames.
PARTS = {
    "Learning check": ("checks.learning.", "observe.losses.", "observe.call_listener"),
    "Shapes of batches": "observe.batch_history",
    "Update check": ("checks.update.", "observe."),
    "Memory tracker": "checks.memory.",
    "Gradient check": "checks.gradient.",
    "Scan of the weights": "checks.anomaly.detect.weight_scan:",
    "Norms of gradients and buffers": "compat.tensors:norms",
    "Record of the step's start": "engine.rerun.",
    "Reading and judging the norms": "checks.anomaly.",
    "Sending events": "",
}
CALLBACKS, TRAINING = "Lightning's calls of callbacks", "Training"


def places(frame):
    """Yield each frame as `module:function`, innermost first."""
    while frame:
        yield f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}"
        frame = frame.f_back


def part_of(stack):
    # Our wrappers stand around the whole step, so only frames inside Lightning's last one count.
    inner = list(itertools.takewhile(lambda place: not place.startswith("lightning."), stack))
    ours = [place for place in inner if place.startswith("lightning_guard.")]
    for part, prefix in PARTS.items():
        if any(place.removeprefix("lightning_guard.").startswith(prefix) for place in ours):
            return part
    is_hook = any(place.endswith(":_call_callback_hooks") for place in stack)
    return CALLBACKS if is_hook else TRAINING


class Sampler:
    """Counts the ticks of each stack."""

    def __init__(self, seconds):
        self.seconds, self.ticks = seconds, Counter()
        self.began = self.counted = self.steps = 0

    def start(self):
        self.began = time.perf_counter()
        signal.signal(signal.SIGALRM, self.sample)
        signal.setitimer(signal.ITIMER_REAL, TICK, TICK)

    def sample(self, number, frame):
        # Python runs a handler once for all the ticks of one long call.
        due = int((time.perf_counter() - self.began) / TICK)
        ticks, self.counted = due - self.counted, due
        self.ticks[tuple(places(frame))] += ticks

    def batches(self, workload):
        """Feed the run. A callback in this place would add to Lightning's calls."""
        endless = itertools.cycle(workload.batches(100))
        yield from itertools.islice(endless, FIRST_STEP)
        self.start()
        while self.counted * TICK < self.seconds:
            self.steps += 1
            yield next(endless)
        signal.setitimer(signal.ITIMER_REAL, 0)


def profile(workload, seconds, callbacks):
    """Return the seconds that a step spends in each part."""
    L.seed_everything(0, verbose=False)
    sampler, parts = Sampler(seconds), Counter()
    with tempfile.TemporaryDirectory() as root:
        bare_trainer(root, callbacks=callbacks).fit(Classifier(workload), sampler.batches(workload))
    for stack, ticks in sampler.ticks.items():
        parts[part_of(stack)] += ticks * TICK / sampler.steps
    return parts


def added_by_guard(workload, seconds):
    """Lightning goes through its hooks even without a callback, and that much is training."""
    parts, plain = profile(workload, seconds, [Guard()]), profile(workload, seconds / 2, [])
    anyway = plain[CALLBACKS] * parts[TRAINING] / plain[TRAINING]
    parts[CALLBACKS] -= anyway
    parts[TRAINING] += anyway
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "transformer"])
    parser.add_argument("--seconds", type=float, default=90)
    options = parser.parse_args()
    be_quiet()
    steady_the_process("cpu")
    torch.set_flush_denormal(True)  # Adam's state decays to them, which would flatter our share
    profiles = [added_by_guard(WORKLOADS[name], options.seconds) for name in options.workloads]

    def row(label, parts):
        sums = ((sum(each[part] for part in parts), each[TRAINING]) for each in profiles)
        cells = (f"{own * 1e6:9.0f} us{own / training:9.2%}" for own, training in sums)
        print(f"{label:32}" + "".join(cells))

    print(f"{'':32}" + "".join(f"{name:>21}" for name in options.workloads))
    for part in (TRAINING, *PARTS, CALLBACKS):
        row(part, [part])
    row("All parts", [*PARTS, CALLBACKS])


if __name__ == "__main__":
    main()
