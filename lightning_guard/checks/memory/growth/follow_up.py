"""Follow growth that has been reported: how fast it is now, and whether it has stopped."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from lightning_guard.checks.memory.growth.series import is_flat
from lightning_guard.checks.memory.growth.trend import Gauge, Rise, Trend
from lightning_guard.checks.memory.holders.diff import Holding
from lightning_guard.checks.memory.holders.inspection import Inspections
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


class FollowUp:
    """Follows one rise that has been reported.

    The rise has stopped when it has been flat for as long as it took to show and its holder has
    stopped growing too, or when the memory has been freed twice between about the same levels.

    Args:
        own: The part of the rise's slope that was reported. The rest may go on.
    """

    def __init__(self, rise: Rise, own: float, holder: Holding | None) -> None:
        self.gauge, self.trend, self._holder = rise.gauge, rise.trend, holder
        self.has_stopped = self._is_falling = False
        own = min(own, rise.slope.typical)
        self._span, self._amount = rise.span, own * rise.span
        self._tolerance = rise.slope.typical - own + _STILL * own
        self._stride = self._wait = rise.span / (len(rise.readings) - 1)
        self._high = self.gauge.level(rise.last)
        self._recent = deque(rise.readings, maxlen=len(rise.readings))
        self._restart(rise.last)
        self.rate = self._present_rate()

    @property
    def peak(self) -> float:
        """The level above which the gauge is growing again."""
        return self._high + max(_STILL * self._amount, self.gauge.floor / 2)

    def add(self, reading: Reading, inspect: Callable[[], Inspections]) -> None:
        """Take in a reading of the trend's phase."""
        level, position = self.gauge.level(reading), self.trend.position(reading)
        self._high = max(self._high, level)
        has_same_workers = self._workers and self._workers <= reading.workers.keys()
        if self.gauge.process == "worker" and not has_same_workers:
            # A leak that ends with each worker and begins in the next has not stopped.
            self._recent = deque([reading], self._recent.maxlen)
            self._restart(reading)
        elif self._repeats_itself(reading):
            self.has_stopped = True
        elif position - self.trend.position(self._recent[-1]) >= 0.9 * self._stride:
            self._recent.append(reading)
            self.rate = self._present_rate()
            if self._has_levelled_off(position, inspect):
                self.has_stopped, self._high = True, level

    def _restart(self, reading: Reading) -> None:
        self._extreme, self._workers = reading, set(reading.workers)
        self._last_fall: tuple[Reading, Reading] | None = None
        self._holder_size: Counter[str] | None = None
        self._measured_at = 0

    def _present_rate(self) -> Rate:
        """Return the rate over the later half of the recent readings."""
        readings = list(self._recent)[(len(self._recent) - 1) // 2 :]
        gauge = self.gauge.in_bytes
        gains = [gauge.level(b) - gauge.level(a) for a, b in pairwise(readings)]
        # A release says nothing about how fast it fills up again.
        kept = [gain for gain in gains if gain > -_RELEASE * self._amount] or [0]
        grown = max(sum(kept), 0) * len(gains) / len(kept)
        passed = readings[-1].when.since(readings[0].when)
        return Rate(grown / passed.seconds, passed.seconds_per_step)

    def _repeats_itself(self, now: Reading) -> bool:
        """Say whether the memory has just been freed a second time, from no higher than before."""
        extreme, last, depth = self._extreme, self._last_fall, _RELEASE * self._amount
        gain = self.gauge.level(now) - self.gauge.level(extreme)
        if self._is_falling:  # then `extreme` is the lowest reading, and otherwise the highest
            self._is_falling = gain < depth
            self._extreme = now if gain < 0 or not self._is_falling else extreme
        elif gain >= 0:
            self._extreme = now
        elif gain < -depth:
            self._is_falling, self._extreme = True, now
            position = self.trend.position
            if last is None or position(extreme) - position(last[0]) >= self._span:
                self._last_fall = extreme, now
                return last is not None and all(map(self._is_flat, last, (extreme, now)))
        return False

    def _is_flat(self, *readings: Reading) -> bool:
        positions, levels = map(self.trend.position, readings), map(self.gauge.level, readings)
        return is_flat(list(positions), list(levels), self._tolerance)

    def _has_levelled_off(self, position: int, inspect: Callable[[], Inspections]) -> bool:
        recent = list(self._recent)
        is_level = len(recent) == self._recent.maxlen and self._is_flat(*recent)
        if self._holder is None:
            return is_level
        earlier, waited = self._holder_size, position - self._measured_at
        if earlier is None:
            if is_level or self._is_flat(*recent[-2:]):
                self._measure(self._holder.path, position, inspect())
            return False
        if not is_level or waited < self._wait:
            return False
        gain = self._measure(self._holder.path, position, inspect()) - earlier
        noise = _STILL / 3 * self._amount / self._span * waited
        if gain["size"] > noise or gain["items"] or gain["opaque"]:
            self._wait *= 1.5  # it may only have slowed, and a census is expensive
            return False
        return True

    def _measure(self, path: str, position: int, inspections: Inspections) -> Counter[str]:
        self._holder_size, self._measured_at = Counter(), position
        for each in inspections.values():
            if holding := each.census.get(path):
                size, opaque = holding.total[self.gauge.measure], holding.total["opaque"]
                self._holder_size.update(size=size, items=holding.count or 0, opaque=opaque)
        return self._holder_size


class ReportedGrowth:
    """All the growth that this rank has reported."""

    def __init__(self) -> None:
        self._follow_ups: dict[Key, FollowUp] = {}

    @property
    def gauges(self) -> set[Gauge]:
        """Those that still grow."""
        return {each.gauge for each in self.growing.values()}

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
        self, trend: Trend, reading: Reading, inspect: Callable[[Gauge, Reading], Inspections]
    ) -> Iterator[tuple[Key, FollowUp]]:
        """Take in one of a trend's readings, and yield the growth that has now stopped."""
        for key, each in self.growing.items():
            # Growth by the epoch can be compared only at the same point of each.
            is_comparable = each.trend.unit == "step" or trend.unit == "epoch"
            if each.trend.phase == trend.phase and is_comparable:
                each.add(reading, partial(inspect, each.gauge, reading))
                if each.has_stopped:
                    yield key, each
