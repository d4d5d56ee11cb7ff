"""Tell steady growth from warm-up, one-off jumps, memory that is freed again, and noise."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from lightning_guard.checks.memory.growth.series import Slope, steady_slope
from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase

Process = Literal["main", "worker", "device"]
Unit = Literal["epoch", "step"]

STEPS_APART = 100
MB = 1_000_000
OBJECT_BYTES = 48
_SCALES = 16
_HIGHEST_FLOOR = 20
_HOLES_DISCOUNT = 0.8
_ALIKE = 0.4


class Gauge(NamedTuple):
    """A figure that a leak drives up.

    Attributes:
        floor: Growth over a window that is too little to mention.
    """

    name: str
    process: Process
    measure: Measure
    floor: int
    level: Callable[[Reading], int]

    @property
    def is_inside_workers(self) -> bool:
        return self.process == "worker" and self.measure != "workers"

    def gain(self, first: Reading, last: Reading) -> float:
        """Return how much higher the level is, apart from what another gauge speaks for."""
        gain: float = self.level(last) - self.level(first)
        if self.name == "resident" and first.heap and last.heap:
            # `HELD` speaks for what is in use, and the holes of a healthy heap settle in jumps.
            gain -= max(last.heap.used - first.heap.used, 0)
            gain -= _HOLES_DISCOUNT * max(last.heap.free - first.heap.free, 0)
        return gain


def _held(reading: Reading) -> int:
    """Bytes in use, free of the allocator's noise. Small objects bypass malloc."""
    if reading.heap is None:
        return 0
    return reading.heap.used + reading.shared + OBJECT_BYTES * reading.objects


WORKER_COUNT = Gauge("workers", "worker", "workers", 3, lambda r: len(r.workers))
HELD = Gauge("held", "main", "bytes", 12 * MB, _held)
RESIDENT = Gauge("resident", "main", "bytes", 24 * MB, lambda r: r.resident)
PRIVATE = Gauge("private", "worker", "bytes", 12 * MB, lambda r: r.in_workers)
FILES = Gauge("files", "main", "files", 12, lambda r: r.files)
WORKER_FILES = Gauge(
    "worker files", "worker", "files", 12, lambda r: sum(w.files for w in r.workers.values())
)
DEVICE = Gauge("device", "device", "device", 12 * MB, lambda r: r.device[0] if r.device else 0)
GAUGES = (WORKER_COUNT, DEVICE, HELD, PRIVATE, FILES, WORKER_FILES, RESIDENT)


class Rise(NamedTuple):
    """Steady growth of one gauge over some readings.

    Attributes:
        slope: Per unit of the trend.
        ripe: It has lasted long enough for a verdict; before that it is worth a first census.
    """

    gauge: Gauge
    readings: Sequence[Reading]
    slope: Slope
    span: int
    floor: float
    ripe: bool

    @property
    def amount(self) -> float:
        return self.slope.typical * self.span


class Trend:
    """The last few readings at one point of an epoch, or every hundred steps, at many scales.

    Scale n keeps every 2**n-th reading, so a slow leak shows in time and memory stays flat.
    """

    def __init__(self, unit: Unit, phase: Phase) -> None:
        self.unit, self.phase = unit, phase
        self._ripe, self._early, self._lag = (4, 3, 1) if unit == "epoch" else (8, 5, 2)
        self.windows: list[deque[Reading]] = []
        self._count = 0
        self._first: Reading | None = None

    def add(self, reading: Reading) -> list[int]:
        """Return the scales that took the reading."""
        self._first = self._first or reading
        scales = [n for n in range(_SCALES) if self._count % 2**n == 0] if self._count else [0]
        for scale in scales:
            if scale == len(self.windows):
                self.windows.append(deque([self._first] * bool(scale), maxlen=self._ripe))
            self.windows[scale].append(reading)
        self._count += 1
        return scales

    @property
    def is_ripe(self) -> bool:
        """Say whether there are enough readings for a verdict."""
        return self._count >= self._ripe

    def position(self, reading: Reading) -> int:
        counts = reading.when.epochs if self.unit == "epoch" else reading.when.steps
        return counts.get(self.phase, 0)

    @property
    def origin(self) -> int:
        return self.position(self._first) if self._first else 0

    def rise(self, gauge: Gauge, scale: int) -> Rise | None:
        window = list(self.windows[scale])
        if len(window) < self._early or gauge.level(window[-1]) <= gauge.level(window[-2]):
            return None
        for length in (self._ripe, self._early):
            readings = window[-length:]
            xs = [self.position(reading) for reading in readings]
            if len(xs) < length:
                continue
            slope = steady_slope(xs, [gauge.level(reading) for reading in readings], self._lag)
            span, share = xs[-1] - xs[0], (length - 1) / (self._ripe - 1)
            # Slower growth must add up to more: a list of one float a step is nobody's problem.
            stretch = span / (length - 1) / (1 if self.unit == "epoch" else STEPS_APART)
            floor = gauge.floor * min(max(stretch, 1) ** 0.5, _HIGHEST_FLOOR)
            if slope and slope.typical * span >= floor * share:
                return Rise(gauge, readings, slope, span, floor, length == self._ripe)
        return None

    def is_undecided(self, gauge: Gauge) -> bool:
        """Say whether the readings end in two rises, which are no trend but forbid an all-clear.

        Over a longer stretch they must be alike, unlike a warm-up that is followed by one jump.
        """
        for scale, window in enumerate(self.windows):
            gains = [gauge.gain(*pair) for pair in pairwise(list(window)[-3:])]
            alike = _ALIKE * max(gains, default=0) if scale else 0
            if len(gains) == 2 and min(gains) >= max(gauge.floor * 2 ** (scale / 2), alike):
                return True
        return False
