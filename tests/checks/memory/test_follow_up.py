"""Growth that stops is withdrawn, and the forecast follows the growth that goes on."""

import sys
from types import SimpleNamespace

import pytest
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_guard.checks.memory.growth.detector import _is_beyond_doubt
from lightning_guard.checks.memory.growth.series import Slope
from lightning_guard.checks.memory.growth.trend import Gauge, Rise, Trend
from lightning_guard.compat.os_counters import Heap
from tests.checks.memory.programs import (
    MB,
    Model,
    block,
    endless,
    fit,
    keep,
    keep_a_little,
    loader,
    lose,
    tab_records,
    unhurried,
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
    return fit(train=loader(10, capped(50), workers=1), max_epochs=14)  # load delays it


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
        self.scratch = block({5: 90, 9: 40}.get(self.current_epoch, 0) * MB)

    return fit(Model(store), max_epochs=12)


def leak_in_each_new_worker():
    train = loader(710, keep_a_little, workers=1, persistent_workers=False)
    return fit(train=train, max_epochs=2)


STORIES = {
    cap_reached_over_epochs: [LEAK, RESOLVED],
    cap_reached_in_an_endless_epoch: [LEAK, RESOLVED],
    cap_reached_in_a_worker: [LEAK, RESOLVED],
    native_that_stops: ["native", RESOLVED],
    flushed_every_few_epochs: [LEAK, RESOLVED],
    pause_and_more: [LEAK, RESOLVED, LEAK],
    leak_that_slows: [LEAK],
    leak_cleared_once: [LEAK],
    leak_beside_two_passing_peaks: [LEAK],
    leak_in_each_new_worker: [LEAK],
}


@pytest.mark.parametrize("program", STORIES, ids=lambda program: program.__name__)
def test_growth_is_withdrawn_if_and_only_if_it_stops(isolate, program):
    first, *later = findings = isolate(unhurried, program)
    assert [finding.cause for finding in findings] == STORIES[program]
    for note in later[:1]:
        assert (note.check, note.severity) == ("memory", "note")
        assert note.evidence["resolves"] == [first.time]


def test_each_of_two_holders_answers_for_its_own_growth(isolate):
    both, *later = isolate(unhurried, cap_beside_a_leak)
    note, rest = sorted(later, key=lambda finding: finding.cause == LEAK)  # either may come first
    assert both.evidence["bytes_per_epoch"] == pytest.approx(40 * MB, rel=0.05)
    assert both.evidence["holder"] == "module.bank: list of 40 tensors, +30 MB per epoch"
    assert "module.kept" in both.evidence["facts"]["Also grew"]
    assert note.evidence["resolves"] == [both.time]
    assert "module.bank" in note.summary
    assert rest.evidence["holder"].startswith("module.kept")


def two_ranks(last_epochs):
    model = Model(lambda self: self.current_epoch > last_epochs[self.global_rank] or keep(self))
    return fit(model, loader(20), loader(4), strategy="ddp_fork", devices=2, max_epochs=12)


def test_growth_is_withdrawn_once_it_has_stopped_on_every_rank(isolate):
    finding, note = isolate(unhurried, two_ranks, [3, 6])
    assert note.evidence["resolves"] == [finding.time]
    assert note.epoch >= 9


def forecasts(stops):
    logger = TensorBoardLogger(".")
    fit(Model(capped(50) if stops else slower), logger=logger, max_epochs=10)
    _, at_the_finding, *_, last = tab_records(logger)
    epoch_ends = dict(zip(last["steps"], last["seconds"], strict=True))
    return at_the_finding["forecast"], last["forecast"], (epoch_ends[100] - epoch_ends[80]) / 2


def test_the_forecast_follows_the_present_rate(isolate):
    _, forecast, seconds_per_epoch = isolate(unhurried, forecasts, stops=False)
    assert 0 < forecast["bytes_per_second"] * seconds_per_epoch < 4 * MB  # it was 10


def test_the_forecast_ends_with_the_growth(isolate):
    at_the_finding, at_the_end, _ = isolate(unhurried, forecasts, stops=True)
    assert at_the_finding["bytes_per_second"] > 0
    assert at_the_end is None


@pytest.mark.parametrize(("held", "is_reported"), [((0, 0, 0, 0), True), ((0, 34, 68, 68), False)])
def test_growth_that_objects_have_held_is_not_counted_as_fragmentation(held, is_reported):
    readings = [SimpleNamespace(heap=Heap(n * MB, 0), shared=0, objects=0) for n in held]
    trend, slope = Trend("epoch", "train"), Slope(34 * MB, 1)
    rise = Rise(
        Gauge.RESIDENT, trend, 0, readings, slope, span=3, floor=Gauge.RESIDENT.floor, ripe=True
    )
    assert _is_beyond_doubt(rise, "fragmentation") == is_reported
