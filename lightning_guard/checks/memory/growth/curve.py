"""A bounded record of a run's memory over time, for the TensorBoard tab."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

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

    @property
    def size(self) -> int:
        return self.main + (self.workers or 0) + (self.device or 0)


class _OthersPoint(NamedTuple):
    seconds: float
    size: int


P = TypeVar("P", ChartPoint, _OthersPoint)


class _Thinned(Generic[P]):
    """Points from the start of the run to now, thinned as it goes on. The highest one stays."""

    def __init__(self) -> None:
        self.points: list[P] = []
        self._gap = 0.0
        self._peak: P | None = None

    def add(self, point: P) -> None:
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
        self._own = _Thinned[ChartPoint]()
        self._others = {name: _Thinned[_OthersPoint]() for name in ("main", "workers", "allocated")}
        self._ranks = 1

    def add(self, point: ChartPoint) -> None:
        self._own.add(point)

    def add_others(self, seconds: float, ranks: int, **sizes: int) -> None:
        """Take in the sums over the other ranks."""
        self._ranks = 1 + ranks
        for name, size in sizes.items():
            if size:  # between two epochs there may be no workers
                self._others[name].add(_OthersPoint(seconds, size))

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
        points, levels = self._own.points, self._others[name].points
        own = [getattr(point, name) for point in points]
        if not levels:
            return own
        times, sizes = zip(*levels, strict=True)
        theirs = np.interp([point.seconds for point in points], times, sizes)
        return [size and size + round(more) for size, more in zip(own, theirs, strict=True)]
