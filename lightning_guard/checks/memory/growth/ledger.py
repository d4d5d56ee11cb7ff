"""The growth that one rank has given verdicts on."""

from collections.abc import Callable, Iterator
from functools import partial

from lightning_guard.checks.memory.growth.classify import Looks
from lightning_guard.checks.memory.growth.follow_up import FollowUp, Rate
from lightning_guard.checks.memory.growth.trend import Gauge, Trend
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.verdict import Key


class Ledger:
    """Contains the gauges whose reported growth goes on."""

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
        """Follow a verdict's growth. Refuse another tooth of a sawtooth that has been withdrawn."""
        known = self._follow_ups.get(key)
        if known and known.has_stopped and known.gauge.level(reading) <= known.peak:
            return False
        if known is None or known.has_stopped:
            self._follow_ups[key] = follow_up
        return True

    def update(
        self, trend: Trend, reading: Reading, look: Callable[[Gauge], Looks]
    ) -> Iterator[tuple[Key, FollowUp]]:
        """Take in one of a trend's readings, and yield the growth that has now stopped."""
        for key, each in self.growing.items():
            # Growth by the epoch can be compared only at the same point of each.
            if each.phase == trend.phase and (each.unit == "step" or trend.unit == "epoch"):
                each.add(reading, partial(look, each.gauge))
                if each.has_stopped:
                    yield key, each
