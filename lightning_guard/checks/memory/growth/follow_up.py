"""Follow growth that has been reported: how fast it is now, and whether it has stopped."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from lightning_guard.checks.memory.growth.classify import Inspections
from lightning_guard.checks.memory.growth.series import is_flat
from lightning_guard.checks.memory.growth.trend import HELD, PRIVATE, Gauge, Rise, Trend
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.verdict import Key

_STILL = 0.15
"""A rise by less than this share of what the reported rate would give is noise."""
_RELEASE = 0.5
"""A fall by this share of the reported growth means that the memory was freed."""


class Rate(NamedTuple):
    """Bytes of RAM a second, and the seconds of a training step over the same stretch."""

    per_second: float
    seconds_per_step: float | None


class _Level(NamedTuple):
    position: int
    amount: float


class _HolderSize(NamedTuple):
    position: int
    amounts: Counter[str]


class FollowUp:
    """Follows one rise that has been reported.

    It has stopped when it has been flat for as long as it took to show, or when it has been
    released twice from and to about the same heights. In the first case its holder must agree.

    Args:
        own: The part of the rise's slope that was reported. The rest may go on.
        path: Of the holder.
    """

    def __init__(self, trend: Trend, rise: Rise, own: float, path: str | None) -> None:
        self.gauge: Gauge = rise.gauge
        self.trend = trend
        self.has_stopped = False
        self._own, self._path, self._span = min(own, rise.slope.typical), path, rise.span
        self._others = rise.slope.typical - self._own
        self._stride = rise.span / (len(rise.readings) - 1)
        self._recent = deque(rise.readings, maxlen=len(rise.readings))
        self._high = self._top = self._level(rise.readings[-1])
        self._last_fall: tuple[_Level, _Level] | None = None
        self._workers = set(rise.readings[-1].workers) if rise.gauge.process == "worker" else None
        self.rate = self._present_rate()
        self._is_falling = False
        self._weighing: _HolderSize | None = None
        self._wait = self._stride

    @property
    def peak(self) -> float:
        """Return the level above which the gauge is growing again."""
        return self._high.amount + max(_STILL * self._own * self._span, self.gauge.floor / 2)

    def add(self, reading: Reading, inspect: Callable[[], Inspections]) -> None:
        """Take in a reading of the trend's phase."""
        now = self._level(reading)
        self._high = max(self._high, now, key=lambda level: level.amount)
        if self._workers is not None and not (
            self._workers and self._workers <= set(reading.workers)
        ):
            # A leak that ends with each worker and begins in the next has not stopped.
            self._workers = set(reading.workers)
            self._recent.clear()
            self._recent.append(reading)
            self._top, self._last_fall, self._weighing = now, None, None
        elif self._repeats_itself(now):
            self.has_stopped = True
        elif now.position - self.trend.position(self._recent[-1]) >= 0.9 * self._stride:
            self._recent.append(reading)
            self.rate = self._present_rate()
            if self._has_levelled_off(now.position, inspect):
                self.has_stopped, self._high = True, now

    def _present_rate(self) -> Rate:
        """Return the rate over the later half of the recent readings."""
        readings = list(self._recent)[(len(self._recent) - 1) // 2 :]
        first, last = readings[0], readings[-1]
        gauge = self.gauge
        if gauge.measure != "bytes":
            gauge = PRIVATE if gauge.process == "worker" else HELD
        gains = [gauge.level(b) - gauge.level(a) for a, b in pairwise(readings)]
        # A release says nothing about how fast it fills up again.
        kept = [gain for gain in gains if gain > -_RELEASE * self._own * self._span] or [0]
        grown = max(sum(kept), 0) * len(gains) / len(kept)
        seconds = last.when.seconds - first.when.seconds
        trained = last.when.steps.get("train", 0) - first.when.steps.get("train", 0)
        return Rate(grown / seconds, seconds / trained if trained else None)

    def _level(self, reading: Reading) -> _Level:
        return _Level(self.trend.position(reading), self.gauge.level(reading))

    def _repeats_itself(self, now: _Level) -> bool:
        """Say whether the memory has just been freed a second time, from no higher than before."""
        top, last, depth = self._top, self._last_fall, _RELEASE * self._own * self._span
        if self._is_falling:  # `top` is the trough
            self._is_falling = now.amount < top.amount + depth
            self._top = now if now.amount < top.amount or not self._is_falling else top
        elif now.amount >= top.amount:
            self._top = now
        elif now.amount < top.amount - depth:
            self._is_falling, self._top = True, now
            if last is None or top.position - last[0].position >= self._span:
                self._last_fall = top, now
                return last is not None and all(map(self._is_flat, last, (top, now)))
        return False

    def _is_flat(self, *levels: _Level) -> bool:
        positions, amounts = zip(*levels, strict=True)
        return is_flat(positions, amounts, self._others + _STILL * self._own)

    def _has_levelled_off(self, position: int, inspect: Callable[[], Inspections]) -> bool:
        levels = [self._level(reading) for reading in self._recent]
        if self._path and self._weighing is None and self._is_flat(*levels[-2:]):
            self._weighing = self._weigh(position, inspect)
        if len(levels) != self._recent.maxlen or not self._is_flat(*levels):
            return False
        if self._path is None:
            return True
        earlier = self._weighing
        if earlier and position - earlier.position < self._wait:
            return False
        self._weighing = now = self._weigh(position, inspect)
        if earlier is None:
            return False
        gain, noise = now.amounts - earlier.amounts, _STILL / 3 * self._own
        has_grown = gain["size"] > noise * (position - earlier.position)
        if has_grown or gain["items"] or gain["opaque"]:
            self._wait *= 1.5  # it may only have slowed, and a census is dear
            return False
        return True

    def _weigh(self, position: int, inspect: Callable[[], Inspections]) -> _HolderSize:
        amounts: Counter[str] = Counter()
        for each in inspect().values():
            if holding := each.census.get(self._path or ""):
                size, opaque = holding.total[self.gauge.measure], holding.total["opaque"]
                amounts.update(size=size, items=holding.count or 0, opaque=opaque)
        return _HolderSize(position, amounts)


class ReportedGrowth:
    """The growth that this rank has reported. It contains the gauges that still grow."""

    def __init__(self) -> None:
        self._follow_ups: dict[Key, FollowUp] = {}

    def __contains__(self, gauge: object) -> bool:
        return any(each.gauge is gauge for each in self.growing.values())

    @property
    def growing(self) -> dict[Key, FollowUp]:
        return {key: each for key, each in self._follow_ups.items() if not each.has_stopped}

    @property
    def rate(self) -> Rate | None:
        """Return the present rate in RAM. Two holders in one process share a gauge."""
        fastest = [
            max(rates, key=lambda rate: rate.per_second)
            for process in ("main", "worker")
            if (rates := [f.rate for f in self.growing.values() if f.gauge.process == process])
        ]
        if not fastest:
            return None
        return Rate(sum(rate.per_second for rate in fastest), fastest[0].seconds_per_step)

    def admit(self, key: Key, follow_up: FollowUp, reading: Reading) -> bool:
        """Follow a verdict's growth, unless withdrawn memory only refills to its earlier peak."""
        known = self._follow_ups.get(key)
        if known and known.has_stopped and known.gauge.level(reading) <= known.peak:
            return False
        if known is None or known.has_stopped:
            self._follow_ups[key] = follow_up
        return True

    def update(
        self, trend: Trend, reading: Reading, inspect: Callable[[Gauge], Inspections]
    ) -> Iterator[tuple[Key, FollowUp]]:
        """Take in one of a trend's readings, and yield the growth that has now stopped."""
        for key, each in self.growing.items():
            # Growth by the epoch can be compared only at the same point of each.
            is_comparable = each.trend.unit == "step" or trend.unit == "epoch"
            if each.trend.phase == trend.phase and is_comparable:
                each.add(reading, partial(inspect, each.gauge))
                if each.has_stopped:
                    yield key, each
