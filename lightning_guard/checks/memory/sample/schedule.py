"""Decide when one rank takes a reading, and pass each reading to the detectors."""

import math
import os
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from time import perf_counter

from lightning_guard.checks.memory.growth import rates
from lightning_guard.checks.memory.growth.all_clear import AllClear
from lightning_guard.checks.memory.growth.by_phase import GrowthByPhase
from lightning_guard.checks.memory.growth.classify import LEAST_COPIED
from lightning_guard.checks.memory.growth.detector import GrowthDetector
from lightning_guard.checks.memory.growth.follow_up import ReportedGrowth
from lightning_guard.checks.memory.growth.trend import MB, STEPS_APART, Trend, Unit
from lightning_guard.checks.memory.limits.near import LimitReader
from lightning_guard.checks.memory.sample.process_tree import (
    CpuBudget,
    Meter,
    Moment,
    PageWalk,
    Reading,
)
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat.devices import device_memory
from lightning_guard.compat.limits import Resource
from lightning_guard.compat.os_counters import UNREADABLE
from lightning_guard.findings.fields import Phase, Position

SECONDS_APART = 3.0
STEPS_APART_IN_DOUBT = 7
EPOCHS_ALWAYS_READ = 5
BOUNDARIES_READ = 6
"""In each epoch, so many changes of phase get a reading whatever it costs."""


class Sampler:
    """Takes one rank's readings. It lasts across Trainer calls, but keeps none of their objects.

    Attributes:
        batches: How many have run, in all phases. An ordinary step only counts itself here.
        due: The value of `batches` that calls for the next reading, unless `deadline` comes first.
        waited: The seconds spent waiting for batches, the latest since `idle_since`.
        verdicts: Those that the monitor has not collected yet.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.batches, self.waited, self.idle_since = 0, 0.0, 0.0
        self.due = self.deadline = math.inf
        self.budget = CpuBudget(0.05, 0.0005)
        self.by_phase = GrowthByPhase()
        self.reported = ReportedGrowth()
        self.latest: Reading | None = None
        self.verdicts: list[MemoryVerdict] = []
        self._limit_reader: LimitReader | None = None
        self._meter = Meter()
        self._began = perf_counter()
        self._phase: Phase | None = None
        self._steps: Counter[Phase] = Counter()
        self._epochs: Counter[Phase] = Counter()
        self._epoch_began: dict[Phase, int] = {}
        self._epoch_lengths: dict[Phase, int] = {}
        self._detectors: dict[tuple[Unit, Phase], GrowthDetector] = {}
        self._census_budgets: dict[Unit, CpuBudget] = defaultdict(lambda: CpuBudget(0.4, 0.0005))
        self._attentive, self._boundaries = True, 0  # an attentive epoch gets extra readings
        self._first_step = self._last_read = 0
        self._copies_checked, self._copying_found = 0, False
        self._all_clear = AllClear("train")

    @property
    def has_judged(self) -> bool:
        """Say whether a leak in this call would have shown, and no rise is left unexplained."""
        doubts = (
            gauge
            for (unit, phase), detector in self._detectors.items()
            if unit == "step" or phase == self._all_clear.phase
            for gauge in detector.doubts
        )
        latest, reported = self.latest, self.reported.gauges
        return latest is not None and self._all_clear.holds(latest, doubts, reported)

    @property
    def has_device(self) -> bool:
        return device_memory(self.context.host.device) is not None

    @property
    def is_active(self) -> bool:
        return self._limit_reader is not None

    @property
    def limits(self) -> LimitReader:
        assert self._limit_reader is not None
        return self._limit_reader

    @property
    def context(self) -> MemoryContext:
        return self.limits.context

    def begin(self, context: MemoryContext) -> None:
        """Start a Trainer call."""
        self._limit_reader, self._first_step = LimitReader(context), self.batches
        self._attentive, self._boundaries = True, 0
        self._all_clear = AllClear(phase := context.host.first_phase)
        self._detectors = {key: d for key, d in self._detectors.items() if key[0] == "epoch"}
        self.enter(phase)
        self.begin_epoch(phase)

    def end(self) -> None:
        """End a Trainer call, and let go of its objects."""
        self._count_steps()
        self._limit_reader = self._phase = None
        self.verdicts.clear()
        self.due = self.deadline = math.inf

    def enter(self, phase: Phase | None) -> None:
        """Close the running phase and open another; `None` is the time between Trainer calls."""
        self._count_steps()
        self.context.loaders.settle()
        self._boundaries += 1
        if self._attentive and (self._boundaries <= BOUNDARIES_READ or self.budget.affords()):
            reading = self._read(phase or "train")
        else:
            reading = None
            self.by_phase.lose_track()
        if not self.context.host.is_rehearsing:
            self._all_clear.note_boundary(self._phase, phase, reading)
        inspect = cache(self.context.inspect_main)
        with suppress(*UNREADABLE):
            for detector in self._detectors.values():
                detector.end_phase(self._phase, inspect)
        self._phase = phase
        self._schedule()

    def begin_epoch(self, phase: Phase) -> None:
        self._count_steps()
        self.context.loaders.settle()
        self._epoch_began[phase] = self._steps[phase]
        self._detectors.pop(("step", phase), None)
        self._schedule()

    def end_epoch(self, phase: Phase) -> None:
        """End a training epoch, or a whole `validate`, `test` or `predict`."""
        self._count_steps()
        self._epochs[phase] += 1
        self._epoch_lengths[phase] = self._steps[phase] - self._epoch_began[phase]
        detector = self._detector("epoch", phase)
        is_wanted = self._attentive or bool(self.reported.growing)
        if is_wanted and (reading := self._read(phase, exact=True)):
            self._consider(detector, reading)
            self._clear_what_was_freed(detector.trend)
            self.limits.end_epoch()
        # Epochs of a few milliseconds are read only now and then.
        is_early = self._epochs[phase] < EPOCHS_ALWAYS_READ
        self._attentive = is_early or bool(detector.suspects) or self.budget.affords()
        self._boundaries = 0
        self._schedule()

    def attend(self) -> None:
        """Take the reading that has become due."""
        self._count_steps()
        if (phase := self._phase) is not None:
            done = self._steps[phase] - self._epoch_began[phase]
            is_point = done % STEPS_APART == 0 or (done == 1 and self._attentive)
            exact = (is_point and done > 1) or self.batches - self._first_step == 32
            if reading := self._read(phase, exact=exact, routine=True):
                for detector in self._detectors.values():
                    detector.note_between(reading)
                if is_point and not self.context.host.is_rehearsing:
                    self._consider(self._detector("step", phase), reading)
                elif exact:
                    self._check_copies(reading)
        self._schedule()

    def before_backward(self) -> None:
        """Read the device's memory while a step's activations are alive."""
        if device := device_memory(self.context.host.device):
            self.limits.step_peak.note_before_backward(device)

    def seconds_left(self, reading: Reading, per_step: float | None) -> float | None:
        """Return how long training will go on, by default at its mean pace so far."""
        host, when = self.context.host, reading.when
        length = host.epoch_length("train") or self._epoch_lengths.get("train")
        return host.seconds_left(per_step or when.seconds_per_step or when.seconds, length)

    def paces(self) -> dict[str, dict[Resource, float]]:
        """Return this rank's growth over each window, for a forecast that another rank makes."""
        return {
            detector.trend.window_name(scale): rates.paces(list(window))
            for detector in self._detectors.values()
            for scale, window in enumerate(detector.trend.windows)
        }

    @property
    def _may_copy(self) -> bool:
        return self.context.loaders.copyable >= LEAST_COPIED and not self._copying_found

    def _detector(self, unit: Unit, phase: Phase) -> GrowthDetector:
        if (unit, phase) not in self._detectors:
            trend, budget = Trend(unit, phase), self._census_budgets[unit]
            detector = GrowthDetector(trend, self.by_phase, budget, self.reported)
            self._detectors[unit, phase] = detector
        return self._detectors[unit, phase]

    def _count_steps(self) -> None:
        if self._phase is not None:
            self._steps[self._phase] += self.batches - self._steps.total()

    def _schedule(self) -> None:
        if (phase := self._phase) is None:
            return
        done = self._steps[phase] - self._epoch_began.setdefault(phase, self._steps[phase])
        waits = [STEPS_APART - done % STEPS_APART]
        waits.append(max(self._last_read + self.limits.safe_steps - self.batches, 1))
        if done == 0 and self._attentive and self._boundaries <= BOUNDARIES_READ:
            waits.append(1)
        if (age := self.batches - self._first_step) < 64:  # 1, 2, 4...: a leak may be fast
            waits.append(2 ** age.bit_length() - age)
        if self.verdicts and self.context.host.world_size == 1:
            waits.append(1)  # the next step hands them over
        detector = self._detectors.get(("step", phase))
        if detector and detector.suspects:
            waits.append(STEPS_APART_IN_DOUBT)
        self.due, self.idle_since = self.batches + min(waits), perf_counter()
        self.deadline = self.idle_since + SECONDS_APART

    def _measure(self, phase: Phase, exact: bool) -> Reading | None:
        when = Moment(perf_counter() - self._began, phase, self._steps.copy(), self._epochs.copy())
        device = device_memory(self.context.host.device)
        # Copy-on-write shows in nothing but a page walk.
        walk: PageWalk = "no" if not exact else "on_credit" if self._may_copy else "if_cheap"
        loaders = self.context.loaders
        may_copy = loaders.copyable >= LEAST_COPIED
        return self._meter.read(when, loaders.families(), device, walk=walk, may_copy=may_copy)

    def _read(self, phase: Phase, *, exact: bool = False, routine: bool = False) -> Reading | None:
        self._last_read = self.batches
        with self.budget.spending(apart_from=self._meter.page_walks):
            reading = self._measure(self._phase or phase, exact)
            if reading is None:
                self.by_phase.lose_track()
                return None
            self.latest = reading
            self.by_phase.add(reading, self.context.host.epoch, self._phase)
            verdicts = self.limits.update(reading, if_changed=routine)
        for verdict in verdicts:
            self._add_verdict(verdict, reading)
        return reading

    def _consider(self, detector: GrowthDetector, reading: Reading) -> None:
        def reread() -> Reading:
            return self._measure(reading.when.phase, exact=False) or reading

        with suppress(*UNREADABLE):
            self._follow_up(detector.trend, reading)
            for verdict in detector.consider(reading, self.context, reread):
                self._add_verdict(verdict, reading)
            self._all_clear.note_trend(detector.trend)
        self._check_copies(reading)

    def _follow_up(self, trend: Trend, reading: Reading) -> None:
        for key, stopped in self.reported.update(trend, reading, self.context.inspect):
            gauge = stopped.gauge
            for detector in self._detectors.values():
                detector.start_afresh(gauge, gauge.level(reading) + gauge.floor / 2)
            verdict = MemoryVerdict("resolved", gauge.process, self._phase, stopped=key)
            self._add_verdict(verdict, reading)

    def _clear_what_was_freed(self, by_epoch: Trend) -> None:
        """Stop doubting growth inside an epoch if the epoch ends at the level of the one before."""
        if len(ends := by_epoch.windows[0]) < 2:
            return
        for detector in (d for (unit, _), d in self._detectors.items() if unit == "step"):
            for gauge in list(detector.doubts):
                if gauge.level(ends[-1]) - gauge.level(ends[-2]) < gauge.floor / 2:
                    detector.clear(gauge)

    def _check_copies(self, reading: Reading) -> None:
        if self._may_copy and reading.in_workers >= 1.1 * self._copies_checked + 8 * MB:
            self._copies_checked = reading.in_workers
            if verdict := rates.copying(reading, self.context):
                self._add_verdict(verdict, reading)

    def _add_verdict(self, verdict: MemoryVerdict, reading: Reading) -> None:
        context, host = self.context, self.context.host
        is_training = host.phase == "train" and host.total_batch_idx >= 0
        verdict.position = host.position(host.batch_idx if is_training else None)
        if verdict.phase != verdict.position["phase"]:
            verdict.position |= Position(phase=verdict.phase, batch_idx=None)
        verdict.table, verdict.reading = self.by_phase.table(), reading
        verdict.usages = verdict.usages or context.usages()
        verdict.seconds_left = self.seconds_left(reading, verdict.seconds_per_step)
        self.verdicts.append(verdict)
        self._copying_found |= verdict.cause == "copy_on_write"
