"""Growth that stops is withdrawn, and growth that is in doubt is no all-clear."""

import sys

import lightning as L
import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_guard import MemoryTracker
from tests.checks.memory.programs import (
    MB,
    ClearingModel,
    Model,
    block,
    endless,
    fit,
    keep,
    keep_a_little,
    loader,
    lose,
    tab_records,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and glibc")

LEAK, RESOLVED = "retained_objects", "resolved"


def capped(most, size=MB, name="kept"):
    """Return a habit with a cap that is not read from the source."""

    def store(owner, *args):
        items = getattr(owner, name)
        items.append(block(size))
        items[:] = items[max(len(items) - most, 0) :]

    return store


def cap_reached_over_epochs():
    return fit(Model(capped(50)), max_epochs=9)


def cap_reached_in_an_endless_epoch():
    return fit(Model(capped(700, 50_000)), endless(), max_steps=1500)


def cap_reached_in_a_worker():
    return fit(train=loader(10, capped(50), workers=1), max_epochs=10)


def native_that_stops():
    return fit(Model(lambda self: self.current_epoch > 4 or lose(MB)), max_epochs=9)


def flushed_every_few_epochs():
    def store(self):
        self.kept = self.kept if self.global_step % 50 else []
        keep(self)

    return fit(Model(store), max_epochs=17)


def cap_beside_a_leak():
    store = capped(50, 3 * MB, "bank")
    return fit(Model(lambda self: (store(self), keep(self)), bank=[]), max_epochs=12)


def pause_and_more():
    return fit(Model(lambda self: 4 < self.current_epoch < 10 or keep(self)), max_epochs=14)


def slower(self):
    keep(self, size=MB if self.current_epoch < 5 else MB // 10)


def leak_that_slows():
    return fit(Model(slower), max_epochs=12)


def leak_cleared_once():
    return fit(
        Model(lambda self: self.kept.clear() if self.global_step == 55 else keep(self)),
        max_epochs=12,
    )


def leak_beside_two_passing_peaks():
    def store(self):
        keep(self)
        self.scratch = block({5: 200, 9: 60}.get(self.current_epoch, 0) * MB)

    return fit(Model(store), max_epochs=12)


def leak_in_each_new_worker():
    train = loader(750, keep_a_little, workers=1, persistent_workers=False)
    return fit(train=train, max_epochs=3)


STORIES = {
    cap_reached_over_epochs: [LEAK, RESOLVED],
    cap_reached_in_an_endless_epoch: [LEAK, RESOLVED],
    cap_reached_in_a_worker: [LEAK, RESOLVED],
    native_that_stops: ["native", RESOLVED],
    flushed_every_few_epochs: [LEAK, RESOLVED],
    cap_beside_a_leak: [LEAK, RESOLVED, LEAK],
    pause_and_more: [LEAK, RESOLVED, LEAK],
    leak_that_slows: [LEAK],
    leak_cleared_once: [LEAK],
    leak_beside_two_passing_peaks: [LEAK],
    leak_in_each_new_worker: [LEAK],
}


@pytest.mark.parametrize("program", STORIES, ids=lambda program: program.__name__)
def test_growth_is_withdrawn_if_and_only_if_it_stops(isolate, program):
    first, *later = findings = isolate(program)
    assert [finding.cause for finding in findings] == STORIES[program]
    for note in later[:1]:
        assert (note.check, note.severity) == ("memory", "note")
        assert note.evidence["resolves"] == [first.time]


def two_ranks(last_epochs):
    model = Model(lambda self: self.current_epoch > last_epochs[self.global_rank] or keep(self))
    return fit(model, loader(20), loader(4), strategy="ddp_fork", devices=2, max_epochs=12)


def test_growth_is_withdrawn_once_it_has_stopped_on_every_rank(isolate):
    finding, note = isolate(two_ranks, [3, 6])
    assert note.evidence["resolves"] == [finding.time]
    assert note.epoch >= 9


def forecasts(stops):
    logger = TensorBoardLogger(".")
    fit(Model(capped(50) if stops else slower), logger=logger, max_epochs=10)
    _, at_the_finding, *_, last = tab_records(logger)
    epoch_ends = dict(zip(last["steps"], last["seconds"], strict=True))
    return at_the_finding["forecast"], last["forecast"], (epoch_ends[100] - epoch_ends[80]) / 2


def test_the_forecast_follows_the_present_rate(isolate):
    _, forecast, seconds_per_epoch = isolate(forecasts, stops=False)
    assert 0 < forecast["bytes_per_second"] * seconds_per_epoch < 4 * MB  # it was 10


def test_the_forecast_ends_with_the_growth(isolate):
    at_the_finding, at_the_end, _ = isolate(forecasts, stops=True)
    assert at_the_finding["bytes_per_second"] > 0
    assert at_the_end is None


def judged(model, train, **options):
    """Return `has_judged` after each epoch, and once more after the run."""
    answers, monitors = [], []

    class Tracker(MemoryTracker):
        def _monitor(self, reporter):
            monitors.append(super()._monitor(reporter))
            return monitors[-1]

    class Asker(L.Callback):
        def on_train_epoch_end(self, *args):
            answers.append(monitors[-1].has_judged)

    fit(model, train, None, Asker(), tracker=Tracker(), **options)
    return "".join("ny"[answer] for answer in (*answers, monitors[-1].has_judged))


def late_leak(self):
    return self.current_epoch < 4 or keep(self, size=2 * MB)


@pytest.mark.parametrize(
    ("model", "train", "options", "answers"),
    [
        (Model(), None, {"max_epochs": 0}, "n"),
        (Model(keep), None, {"max_epochs": 2}, "nnn"),
        (Model(), None, {}, "nnnyy"),
        (Model(keep), None, {"max_epochs": 8}, "nnnyyyyyy"),
        (Model(late_leak), None, {"max_epochs": 7}, "nnnyynyy"),
        (Model(), loader(5000), {"max_steps": 600}, "nn"),
        (Model(), loader(5000), {"max_steps": 700}, "yy"),
        (ClearingModel(keep_a_little), loader(410), {}, "nnnyy"),
    ],
    ids=["no step", "short", "healthy", "reported", "late", "few steps", "many steps", "sawtooth"],
)
def test_it_has_judged_only_with_enough_readings_and_no_doubt(
    isolate, model, train, options, answers
):
    assert isolate(judged, model, train, **options) == answers
