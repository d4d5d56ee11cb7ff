"""Tell steady growth from warm-up, one-off jumps, a sawtooth and noise."""

from collections import deque
from collections.abc import Callable, Sequence
from statistics import median
from typing import Literal, NamedTuple

from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.finding import Phase

Process = Literal["main", "worker", "device"]
Unit = Literal["epoch", "step"]

STEPS_APART = 100
MB = 1_000_000
OBJECT_BYTES = 48
_SCALES = 16
_HIGHEST_FLOOR = 20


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


class Slope(NamedTuple):
    """The slopes between neighbours in a series."""

    typical: float
    evenness: float
    """The least slope over the typical one; 1 for a straight line."""


def steady_slope(xs: Sequence[float], ys: Sequence[float], lag: int = 1) -> Slope | None:
    """Return the slope if every part of a series rises and the last part has not slowed.

    Args:
        lag: Compare points this far apart, so that a staircase counts as steady.

    >>> steady_slope(range(4), [0, 40, 580, 620]).typical  # one jump does not hide a leak
    40.0
    >>> warm_up, jump = [0, 80, 120, 140], [0, 0, 500, 501]
    >>> steady_slope(range(4), warm_up), steady_slope(range(4), jump)
    (None, None)
    """
    slopes = [(ys[n] - ys[n - lag]) / (xs[n] - xs[n - lag]) for n in range(lag, len(xs))]
    middle = median(slopes) if len(slopes) > 2 else min(slopes)
    last = (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])
    if middle <= 0 or min(slopes) < 0.4 * middle or min(slopes[-1], 2 * last) < 0.7 * middle:
        return None
    overall = (ys[-1] - ys[0]) / (xs[-1] - xs[0])
    is_staircase = max(slopes) >= 1.4 * middle and lag > 1
    return Slope(overall if is_staircase and overall < 2 * middle else middle, min(slopes) / middle)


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
