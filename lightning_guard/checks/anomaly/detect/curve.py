"""Notice that a loss has climbed far above where it began. That is a suspicion and no finding."""

import math
from statistics import median
from typing import NamedTuple

FAR = 4
"""A loss is high beyond this many times the first one's size, or the progress since, above it."""
STEPS_HIGH = 10
RUNAWAY_STEPS, RUNAWAY_FACTOR = 2, 100
"""An explosion can overflow long before `STEPS_HIGH`."""
RETEST_FACTOR = 10

_HIGHS_UNTIL_NORMAL = 200
_MOST_POINTS = 512
_SHORTEST_PLATEAU = 50
_NOTICEABLE_RISE = 0.5
_SHARE_OF_PROGRESS = 0.1
"""A rise by less is noise, however many times a loss near 0 it may be."""


class Point(NamedTuple):
    step: int
    loss: float
    learning_rate: float | None


class Curve:
    """One optimizer's loss at each update. Older points are thinned out.

    Attributes:
        streak: How many of the latest are high.
    """

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.streak = 0
        self.start = self._best = math.nan
        self._highs, self._acquitted, self._streak_to_retest = 0, 0.0, STEPS_HIGH

    def add(self, point: Point) -> None:
        loss, points = point.loss, self.points
        points.append(point)
        if len(points) > _MOST_POINTS:
            del points[1 : _MOST_POINTS // 2 : 2]
        if loss <= self.start:  # nearly always
            self.streak = 0
            if loss < self._best:
                self._best = loss
        elif math.isnan(self.start):
            self._begin_at(loss)
        else:
            self.streak = self.streak + 1 if loss > self.high_level else 0
            self._highs += bool(self.streak)

    @property
    def high_level(self) -> float:
        return self.start + self._margin

    @property
    def is_suspect(self) -> bool:
        if self.streak < RUNAWAY_STEPS:
            return False
        excess = self._excess
        is_runaway = excess > max(RUNAWAY_FACTOR * self._margin, RETEST_FACTOR * self._acquitted)
        has_grown = self.streak >= STEPS_HIGH and excess > RETEST_FACTOR * self._acquitted
        return is_runaway or has_grown or self.streak >= self._streak_to_retest

    def acquit(self) -> None:
        """Note that the weights are not what made the loss rise, so far."""
        self._acquitted = self._excess
        self._streak_to_retest = max(self._streak_to_retest, 2 * self.streak)

    def accept_lasting_rise(self) -> None:
        if self._highs > _HIGHS_UNTIL_NORMAL:
            self._begin_at(max(point.loss for point in self.points[-STEPS_HIGH:]))

    def go_back_to(self, step: int) -> None:
        self.points = [point for point in self.points if point.step < step]
        self._begin_at(self.start)

    def foot(self) -> int:
        """Return the index of the point where the present rise began, or the last if none has."""
        losses, steps = [p.loss for p in self.points], [p.step for p in self.points]
        level = [median(losses[max(n - 4, 0) : n + 1]) for n in range(len(losses))]
        low = last = len(losses) - 1
        level[last] = max(level[last], losses[last] if self.streak else -math.inf)
        while True:  # down the slope, until it flattens out
            reach = steps[low] - max(_SHORTEST_PLATEAU, steps[last] - steps[low])
            lower = min((n for n in range(low + 1) if steps[n] >= reach), key=level.__getitem__)
            if level[low] <= _noticeably_above(level[lower]):
                break
            low = lower
        limit = _noticeably_above(level[low])
        calm = (n for n in range(low, last + 1) if max(level[n], losses[n]) <= limit)
        return last if low == last else max(calm, default=0 if low < 5 else low - 4)

    @property
    def is_rising(self) -> bool:
        """Whether the latest losses lie well above the usual ones of late."""
        losses = [point.loss for point in self.points[-_MOST_POINTS // 2 :]] or [0.0]
        usual, now = median(losses), median(losses[-STEPS_HIGH:])
        noise = _SHARE_OF_PROGRESS * (self.start - self._best)
        return bool(self.streak) or now > max(_noticeably_above(usual), usual + noise)

    @property
    def _margin(self) -> float:
        return FAR * max(abs(self.start), self.start - self._best)

    @property
    def _excess(self) -> float:
        return self.points[-1].loss - self.start

    def _begin_at(self, loss: float) -> None:
        self.start, self._best, self.streak = loss, loss, 0
        self._highs, self._acquitted, self._streak_to_retest = 0, 0.0, STEPS_HIGH


def _noticeably_above(level: float) -> float:
    return level + _NOTICEABLE_RISE * abs(level)
