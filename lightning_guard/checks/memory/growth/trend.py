"""Tell steady growth from warm-up, one-off jumps, memory that is freed again, and noise."""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import pairwise
from statistics import median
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


def _held(reading: Reading) -> int:
    """Return the bytes in use. Python's small objects bypass malloc, so they are counted."""
    if reading.heap is None:
        return 0
    return reading.heap.used + reading.shared + OBJECT_BYTES * reading.objects


class Gauge(Enum):
    """A quantity that a leak would drive up. Each comes after those that may explain it.

    Attributes:
        floor: Less growth than this over a window of readings is not reported.
        level: Returns its value in a reading.
    """

    WORKER_COUNT = "worker", "workers", 3, lambda r: len(r.workers)
    DEVICE = "device", "device", 12 * MB, lambda r: r.device.allocated if r.device else 0
    HELD = "main", "bytes", 12 * MB, _held
    PRIVATE = "worker", "bytes", 12 * MB, lambda r: r.in_workers
    FILES = "main", "files", 12, lambda r: r.files
    WORKER_FILES = "worker", "files", 12, lambda r: sum(w.files for w in r.workers.values())
    RESIDENT = "main", "bytes", 24 * MB, lambda r: r.resident

    def __init__(
        self, process: Process, measure: Measure, floor: int, level: Callable[[Reading], int]
    ) -> None:
        self.process, self.measure, self.floor, self.level = process, measure, floor, level

    @property
    def is_inside_workers(self) -> bool:
        return self.process == "worker" and self.measure != "workers"

    @property
    def in_bytes(self) -> "Gauge":
        """This gauge if it measures RAM, or else the one that does in the same processes."""
        in_ram = Gauge.PRIVATE if self.process == "worker" else Gauge.HELD
        return self if self.measure == "bytes" else in_ram

    def gain(self, first: Reading, last: Reading) -> float:
        """Return how much higher the level is, without what another gauge measures better."""
        gain: float = self.level(last) - self.level(first)
        if self is Gauge.RESIDENT and first.heap and last.heap:
            # `HELD` measures what is in use, and a healthy heap's free space grows in jumps.
            gain -= max(last.heap.used - first.heap.used, 0)
            gain -= _HOLES_DISCOUNT * max(last.heap.free - first.heap.free, 0)
        return gain


class Rise(NamedTuple):
    """Steady growth of one gauge over some readings.

    Attributes:
        scale: The trend's window that the readings come from.
        span: The steps or epochs between the first reading and the last, as `slope` counts them.
        ripe: It has lasted long enough for a verdict. Before that it is worth a first census.
    """

    gauge: Gauge
    trend: "Trend"
    scale: int
    readings: Sequence[Reading]
    slope: Slope
    span: int
    floor: float
    ripe: bool

    @property
    def amount(self) -> float:
        return self.slope.typical * self.span

    @property
    def last(self) -> Reading:
        return self.readings[-1]

    def span_since(self, reading: Reading) -> int:
        return self.trend.position(self.last) - self.trend.position(reading)

    def amount_since(self, reading: Reading) -> float:
        """Return the steady growth since an earlier reading, without any one-off jump."""
        gained = self.gauge.level(self.last) - self.gauge.level(reading)
        return min(self.slope.typical * self.span_since(reading), gained)

    def slope_of(self, level: Callable[[Reading], int]) -> float:
        """Return how fast another quantity has grown over the same readings."""
        position, pairs = self.trend.position, pairwise(self.readings)
        return max(median((level(b) - level(a)) / (position(b) - position(a)) for a, b in pairs), 0)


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
        return counts[self.phase]

    def window_name(self, scale: int) -> str:
        """Return a name that stands for the same stretch of the run on every rank."""
        return f"{self.phase} {self.unit} {scale}"

    @property
    def origin(self) -> int:
        return self.position(self._first) if self._first else 0

    def rise(self, gauge: Gauge, scales: Sequence[int]) -> Rise | None:
        """Return the clearest steady growth of a gauge at any of some scales."""
        rises = filter(None, (self._rise(gauge, scale) for scale in scales))
        return max(rises, key=lambda rise: (rise.ripe, rise.amount / rise.floor), default=None)

    def _rise(self, gauge: Gauge, scale: int) -> Rise | None:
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
                return Rise(gauge, self, scale, readings, slope, span, floor, length == self._ripe)
        return None

    def is_undecided(self, gauge: Gauge) -> bool:
        """Say whether the readings end in two rises, too few for a trend but enough for doubt.

        Over a longer stretch they must be alike, unlike a warm-up that is followed by one jump.
        """
        for scale, window in enumerate(self.windows):
            gains = [gauge.gain(*pair) for pair in pairwise(list(window)[-3:])]
            alike = _ALIKE * max(gains, default=0) if scale else 0
            if len(gains) == 2 and min(gains) >= max(gauge.floor * 2 ** (scale / 2), alike):
                return True
        return False
