"""Count a page that a fork has stopped sharing towards the process that wrote to it.

When the main process writes to a shared page it gets a new one, and its resident size stays. The
old page is left behind in the worker, where the kernel counts it as private.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from lightning_guard.compat.os_counters import Footprint, Heap, Pages

_FEWEST_STEPS = 16  # over fewer, prefetching decides how many faults a step seems to take
_SURE = 0.9


class _Fork(NamedTuple):
    """A forked worker, as of the last walk of its page tables.

    Attributes:
        born_with: Its resident bytes at the fork.
        left_behind: The bytes that it keeps only because the main process wrote to them.
        copied: The inherited bytes that it may have written to itself.
        filled: What the main process had put into inherited heap by then.
        churn: The fewest bytes a step that it has faulted in and not kept, as for each batch.
    """

    born_with: int
    left_behind: int = 0
    copied: int = 0
    faulted: int = 0
    filled: int = 0
    grown: int = 0
    steps: int | None = None
    churn: float | None = None


class Forks:
    """Counts a private page as the worker's, unless the main process seems to have written it."""

    def __init__(self) -> None:
        self._forks: dict[int, _Fork] = {}
        self._before: tuple[int, Heap] | None = None
        self._filled = 0

    @property
    def left_behind(self) -> int:
        # Several workers still share what is left behind, so no walk shows it as private.
        return max(sum(fork.left_behind for fork in self._forks.values()), self._filled)

    def add(self, family: Sequence[int], born_with: int) -> None:
        self._forks |= dict.fromkeys(family, _Fork(born_with, filled=self._filled))

    def update(self, alive: Container[int], own: Footprint, heap: Heap | None) -> None:
        """Follow how much the main process puts into heap that was free when it forked."""
        self._forks = {pid: fork for pid, fork in self._forks.items() if pid in alive}
        if self._forks and self._before and heap:
            resident, then = self._before
            unseen = (heap.used - then.used) - (own.resident - resident)
            self._filled = max(self._filled, min(unseen, then.free - heap.free))
        else:
            self._before, self._filled = heap and (own.resident, heap), 0

    def guess_inherited(self, pid: int, resident: int, faulted: int | None) -> int | None:
        """Assume that a worker that has not been walked has copied as much as the others have."""
        walked = [fork.copied for fork in self._forks.values() if fork.steps is not None]
        if pid not in self._forks or not walked or faulted is None:
            return None
        born_with = self._forks[pid].born_with
        return born_with - max(min(*walked, faulted - max(resident - born_with, 0)), 0)

    def own_part(
        self, family: Sequence[int], pages: Pages, resident: int, faulted: int | None, steps: int
    ) -> int:
        """Take in a walk of a family's first worker, and return the bytes of its own making."""
        if (last := self._forks.get(family[0])) is None:
            return pages.private
        grown = max(resident - last.born_with, 0)
        parted = max(pages.private - grown, 0)
        filled = self._filled - last.filled if len(self._forks) == 1 else 0
        newly_parted = max(parted - last.left_behind - last.copied, 0)
        bounds: list[float] = [parted - last.left_behind - min(filled, newly_parted)]
        # To copy a page, the worker must touch it, and take a fault beyond its usual ones.
        faults = (faulted or 0) - last.faulted
        since = 0 if last.steps is None else steps - last.steps
        if faulted is not None:
            bounds.append(last.copied + max(faults - _SURE * (last.churn or 0) * since, 0))
        if pages.touched is not None:
            bounds.append(pages.touched - grown)
        copied, churn = int(max(min(bounds), 0)), last.churn
        if since >= _FEWEST_STEPS and pages.touched is not None:
            kept = max(copied - last.copied, 0) + max(grown - last.grown, 0)
            churn = min(max(faults - kept, 0) / since, math.inf if churn is None else churn)
        fork = _Fork(
            last.born_with, parted - copied, copied, faulted or 0, self._filled, grown, steps, churn
        )
        self._forks |= dict.fromkeys(family, fork)
        return pages.private - fork.left_behind
