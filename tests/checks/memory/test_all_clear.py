"""The tracker has judged only when it would have caught a leak, and no rise is in doubt."""

import sys
from functools import partial

import lightning as L
import pytest

from lightning_guard import MemoryTracker
from tests.checks.memory.programs import (
    MB,
    ClearingModel,
    Model,
    fit,
    keep,
    keep_a_little,
    loader,
    unhurried,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")


def judged(model, steps, **options):
    """Return `has_judged` after each epoch, and once more after the run."""
    answers, monitors = [], []

    class Tracker(MemoryTracker):
        def _monitors(self, runner):
            monitors.extend(super()._monitors(runner))
            return monitors[-1:]

    class Asker(L.Callback):
        def on_train_epoch_end(self, *args):
            answers.append(monitors[-1].has_judged)

    fit(model, loader(steps), None, Asker(), tracker=Tracker(), **options)
    return "".join("ny"[answer] for answer in (*answers, monitors[-1].has_judged))


def keep_much(self, at=None):
    return (at is None or self.global_step in at) and keep(self, size=30 * MB)


def late_leak(self):
    return self.current_epoch < 4 or keep(self, size=2 * MB)


def at_steps(*steps):
    return Model(partial(keep_much, at=steps))


RUNS = {
    # name: model, steps in an epoch, options, answers
    "no step": (Model(), 10, {"max_epochs": 0}, "n"),
    "short": (Model(keep), 10, {"max_epochs": 2}, "nnn"),
    "healthy": (Model(), 10, {}, "nnnyy"),
    "reported": (Model(keep), 10, {"max_epochs": 8}, "nnnyyyyyy"),
    "late": (Model(late_leak), 10, {"max_epochs": 7}, "nnnyynyy"),
    "one jump": (at_steps(55), 10, {"max_epochs": 7}, "nnnyyyyy"),
    "few steps": (Model(), 5000, {"max_steps": 600}, "nn"),
    "many steps": (Model(), 700, {"max_epochs": 1}, "yy"),
    "sawtooth": (ClearingModel(keep_a_little), 410, {}, "nnnyy"),
    "once an epoch": (at_steps(0, 700), 700, {"max_epochs": 2}, "ynn"),
    "in validation": (Model(evaluate=keep_much), 700, {"max_epochs": 1}, "nn"),
    "now and then": (at_steps(150, 450, 750), 800, {"max_epochs": 1}, "nn"),
}


@pytest.mark.parametrize("name", RUNS)
def test_it_has_judged_only_with_enough_readings_and_no_doubt(isolate, name):
    model, steps, options, answers = RUNS[name]
    assert isolate(unhurried, judged, model, steps, **options) == answers
