"""A bounded record of a run's memory over time, for the TensorBoard tab."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_guard.checks.memory.growth.trend import Gauge
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase

MOST_POINTS = 300


class ChartPoint(NamedTuple):
    """This rank at one reading. `allocated` is what the main process has in use."""

    seconds: float
    step: int
    phase: Phase
    main: int
    workers: int | None
    device: int | None
    allocated: int | None = None

    @classmethod
    def of(cls, reading: Reading, step: int) -> "ChartPoint":
        when, device = reading.when, reading.device.allocated if reading.device else None
        workers, allocated = reading.in_workers or None, Gauge.HELD.level(reading) or None
        return cls(when.seconds, step, when.phase, reading.main, workers, device, allocated)

    @property
    def size(self) -> int:
        return self.main + (self.workers or 0) + (self.device or 0)


class _Thinned:
    """Points from the start of the run to now, thinned as it goes on. The highest one stays."""

    def __init__(self) -> None:
        self.points: list[ChartPoint] = []
        self._gap = 0.0
        self._peak: ChartPoint | None = None

    def add(self, point: ChartPoint) -> None:
        points = self.points
        if self._peak is None or point.size >= self._peak.size:
            self._peak = point
        is_close = len(points) > 1 and points[-1].seconds - points[-2].seconds < self._gap
        if is_close and points[-1] is not self._peak:
            points.pop()
        points.append(point)
        if len(points) > MOST_POINTS:
            points[1:-1] = [p for n, p in enumerate(points[1:-1]) if n % 2 or p is self._peak]
            self._gap = (point.seconds - points[0].seconds) / len(points)


class MemoryChart:
    """The memory of all ranks on a machine, since the limit and the forecast count them all.

    The others are heard from only now and then. They are interpolated, and taken to have been
    there from the start, so that news of them does not seem a jump.
    """

    def __init__(self) -> None:
        self._own, self._others, self._ranks = _Thinned(), _Thinned(), 1

    def add(self, point: ChartPoint) -> None:
        self._own.add(point)

    def add_others(self, seconds: float, points: Sequence[ChartPoint]) -> None:
        """Take in the latest point of each other rank."""
        names = ("main", "workers", "allocated")
        sums: dict[str, Any] = {name: sum(getattr(p, name) or 0 for p in points) for name in names}
        self._others.add(points[0]._replace(seconds=seconds, **sums))
        self._ranks = 1 + len(points)

    def record(self) -> dict[str, Any]:
        points = self._own.points
        processes = {name: self._with_others(name) for name in ("main", "workers")}
        if any(point.device is not None for point in points):
            processes["device"] = [point.device for point in points]
        return {
            "seconds": [round(point.seconds, 3) for point in points],
            "steps": [point.step for point in points],
            "phases": [point.phase for point in points],
            "processes": processes,
            "allocated": self._with_others("allocated"),
            "ranks": self._ranks,
        }

    def _with_others(self, name: str) -> list[int | None]:
        points = self._own.points
        own = [getattr(point, name) for point in points]
        # Between two epochs there may be no workers.
        heard = [(p.seconds, size) for p in self._others.points if (size := getattr(p, name))]
        if not heard:
            return own
        times, sizes = zip(*heard, strict=True)
        theirs = np.interp([point.seconds for point in points], times, sizes)
        return [size and size + round(more) for size, more in zip(own, theirs, strict=True)]
