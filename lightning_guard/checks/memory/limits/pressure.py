"""How near a limit is."""

from collections import deque
from itertools import pairwise

from lightning_guard.compat.limits import Usage

NEAR_SHARE = 0.1
NEAR_AT_MOST = 4e9


class Pressure:
    """Follows one limit's use, to tell when the next rise might exceed it."""

    def __init__(self, usage: Usage) -> None:
        self.usage, self.is_reported = usage, False
        self._trail: deque[tuple[float, int, int]] = deque(maxlen=16)  # seconds, steps and use
        self._peak = usage.used
        self._jumps = deque([0, 0, 0], maxlen=3)  # the largest in each epoch; the last is running

    def update(self, usage: Usage, seconds: float, steps: int) -> None:
        self.usage = usage
        self._jumps[-1] = max(self._jumps[-1], usage.used - self._peak)
        self._peak = max(self._peak, usage.used)
        if self._trail and steps == self._trail[-1][1]:
            self._trail.pop()
        self._trail.append((seconds, steps, usage.used))

    def end_epoch(self) -> None:
        self._jumps.append(0)

    @property
    def per_second(self) -> float:
        (began, _, first), (now, _, last) = self._trail[0], self._trail[-1]
        return (last - first) / (now - began) if now > began else 0.0

    @property
    def per_step(self) -> float:
        (_, began, first), (_, now, last) = self._trail[0], self._trail[-1]
        return (last - first) / (now - began) if now > began else 0.0

    @property
    def steps_left(self) -> float:
        """Return the steps until the limit at the fastest recent pace, which may not last."""
        pace = max([self.per_step, *self._paces()[-1:]])
        return self.usage.room / pace if pace > 0 else float("inf")

    def is_near(self, own: float) -> bool:
        """Say whether little is left, or less than a rise that keeps coming back.

        Args:
            own: This run's part of the use. Others filling a machine is not our finding.
        """
        usage, paces = self.usage, self._paces()[-3:]
        recurring = 1.25 * max(map(min, pairwise(self._jumps)))
        if len(paces) == 3:
            recurring = max(recurring, 3 * min(paces))
        # A well-used device is always nearly full.
        little = 0 if usage.resource == "device" else min(NEAR_SHARE * usage.size, NEAR_AT_MOST)
        return usage.room < min(max(little, recurring), own)

    def _paces(self) -> list[float]:
        pairs = pairwise(self._trail)
        return [(after[2] - before[2]) / max(after[1] - before[1], 1) for before, after in pairs]
