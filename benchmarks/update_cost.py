"""The CPU time that a step spends inside the update check, after its first 64 updates.

    python benchmarks/update_cost.py [WORKLOAD ...]

This is too little to show between two runs. It leaves out Lightning's calls of the callback, which
`overhead.py --monitors update` includes.
"""

import argparse
import itertools
import tempfile
import time

import lightning as L
from workloads import WORKLOADS, Classifier, bare_trainer, be_quiet

from lightning_guard import UpdateCheck

FIRST_WINDOW, STEPS = 64, 256


class Timed(UpdateCheck):
    seconds = 0.0

    def _monitors(self, runner):
        safely = runner.safely

        def timed(*args):
            began = time.process_time()
            safely(*args)
            self.seconds += time.process_time() - began

        runner.safely = timed
        return super()._monitors(runner)


class Clock(L.Callback):
    def __init__(self, check):
        self.check, self.readings = check, []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in (FIRST_WINDOW, FIRST_WINDOW + STEPS):
            self.readings.append((time.process_time(), self.check.seconds))


def measure(workload):
    """Return the seconds of a whole step, and those inside the check."""
    L.seed_everything(0, verbose=False)
    clock = Clock(check := Timed())
    with tempfile.TemporaryDirectory() as root:
        trainer = bare_trainer(root, callbacks=[check, clock], max_steps=FIRST_WINDOW + STEPS)
        trainer.fit(Classifier(workload), itertools.cycle(workload.batches(100)))
    return [(after - before) / STEPS for before, after in zip(*clock.readings, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "transformer"])
    be_quiet()
    print(f"{'workload':14}{'step':>10}{'in the check':>15}{'share':>8}")
    for name in parser.parse_args().workloads:
        step, own = measure(WORKLOADS[name])
        print(f"{name:14}{step * 1e3:7.1f} ms{own * 1e6:12.0f} us{own / (step - own):8.2%}")


if __name__ == "__main__":
    main()
