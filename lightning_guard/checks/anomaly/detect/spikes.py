"""Tell a finite explosion from noise, from numbers that are on the CPU already."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

Quantity = Literal["loss", "gradient norm"]

WARM_UP_STEPS = 50
BLOCK_STEPS = 50
HUGE_GRADIENT = 1e18
"""Its square is near float32's limit, which is where optimizers' second moments break."""
_ACCEPTED_AFTER = 2
_OUTLIER_GAP = 30
"""Values of the warm-up that lie this many times above all the others are no part of its range."""
_MOST_OUTLIERS = WARM_UP_STEPS // 5


class _Margin(NamedTuple):
    widths: float
    """How far a spike lies above the recent range, in widths of that range."""
    early_multiple: float
    """A spike also exceeds this multiple of the warm-up's mean."""


_MARGINS = {"loss": _Margin(10, 5), "gradient norm": _Margin(15, 30)}


class Spike(NamedTuple):
    """A value beyond its limit. `largest` names the parameter with the largest gradient norm."""

    quantity: Quantity
    value: float
    limit: float
    recent: tuple[float, float] | None
    largest: tuple[str, float] | None = None


@dataclass
class _Series:
    """The range of the last 50 to 100 values, in constant time and memory."""

    count: int = 0
    early_mean: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    earlier_low: float = math.inf
    earlier_high: float = -math.inf
    streak: int = 0
    warm_up: list[float] = field(default_factory=list)

    @property
    def recent(self) -> tuple[float, float]:
        return min(self.low, self.earlier_low), max(self.high, self.earlier_high)

    def limit(self, margin: _Margin) -> float:
        if self.count < WARM_UP_STEPS:
            return math.inf
        # Near zero, any hard batch is thousands of times the recent values and still harmless.
        floor = margin.early_multiple * self.early_mean
        low, high = self.recent
        return max(high + max(margin.widths * (high - low), abs(high)), floor) or math.inf

    def add(self, value: float) -> None:
        self.count += 1
        if self.count <= WARM_UP_STEPS:
            self.early_mean += (abs(value) - self.early_mean) / self.count
            self.warm_up.append(value)
        if not self.low <= value <= self.high:
            self.low, self.high = min(self.low, value), max(self.high, value)
        if self.count == WARM_UP_STEPS:
            self._drop_outliers()
        if self.count % BLOCK_STEPS == 0:
            self.earlier_low, self.earlier_high = self.low, self.high
            self.low, self.high = math.inf, -math.inf

    def _drop_outliers(self) -> None:
        """Leave the warm-up's outliers out of the range, or no later one would be a spike."""
        values, self.warm_up = sorted(self.warm_up, key=abs), []
        for count in range(max(len(values) - _MOST_OUTLIERS, _MOST_OUTLIERS), len(values)):
            if abs(values[count]) > _OUTLIER_GAP * abs(values[count - 1]) > 0:
                usual = values[:count]
                self.low, self.high = min(usual), max(usual)
                self.early_mean = sum(map(abs, usual)) / count
                return


class SpikeDetector:
    """One series for each quantity and optimizer.

    >>> detector = SpikeDetector()
    >>> [detector.judge("loss", 0, loss) for loss in [1.0, 1.1] * 30 + [90.0]][-2:]
    [None, Spike(quantity='loss', value=90.0, limit=5.25..., recent=(1.0, 1.1), largest=None)]
    """

    def __init__(self) -> None:
        self._series: dict[tuple[str, int], _Series] = {}
        self._waiting: tuple[int, list[Any]] = 0, []
        self._entered = 0

    def judge(self, quantity: Quantity, optimizer: int, value: float) -> Spike | None:
        series = self._series.get((quantity, optimizer))
        if series is None:
            series = self._series[quantity, optimizer] = _Series()
        is_in_range = value <= series.high and value < HUGE_GRADIENT  # nearly always
        limit = math.inf if is_in_range else series.limit(_MARGINS[quantity])
        if quantity == "gradient norm" and value >= HUGE_GRADIENT:
            limit = min(limit, math.sqrt(value))
        if value <= limit:
            series.streak = 0
            series.add(value)
            return None
        spike = Spike(quantity, value, limit, series.recent if series.count else None)
        # One spike must not widen the range, but a lasting shift becomes the new normal.
        series.streak += 1
        if series.streak > _ACCEPTED_AFTER:
            series.add(value)
        return spike

    def limit(self, quantity: Quantity, optimizer: int) -> float:
        return self._series.get((quantity, optimizer), _Series()).limit(_MARGINS[quantity])

    def steady_steps(self, optimizer: int) -> int:
        """Return for how many steps no limit can fall. Within a block, the ranges only widen."""
        steps = BLOCK_STEPS
        for quantity, margin in _MARGINS.items():
            series = self._series.get((quantity, optimizer), _Series())
            is_known = series.limit(margin) < math.inf or series.count < WARM_UP_STEPS
            if series.streak or not is_known:
                return 0
            steps = min(steps, BLOCK_STEPS - series.count % BLOCK_STEPS)
        return steps

    def expect(self, optimizer: int, passed: list[Any]) -> None:
        """Take the list to which the quick test adds the steps that it passes, for `catch_up`."""
        self._waiting, self._entered = (optimizer, passed), 0

    def catch_up(self) -> None:
        optimizer, passed = self._waiting
        for (loss, *norms), _ in passed[self._entered :]:
            self.judge("loss", optimizer, loss)
            self.judge("gradient norm", optimizer, math.hypot(*norms))
        self._entered = len(passed)

    def restart(self, optimizer: int) -> None:
        """Warm up again, because other parameters are being trained now."""
        self._series = {key: s for key, s in self._series.items() if key[1] != optimizer}

    def state_dict(self) -> list[dict[str, Any]]:
        self.catch_up()
        return [{"key": list(key), **asdict(series)} for key, series in self._series.items()]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        self._series = {
            tuple(entry["key"]): _Series(**{k: v for k, v in entry.items() if k != "key"})
            for entry in state
        }
