"""Readings of a rank's process tree, taken within a time budget."""

import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import Literal, NamedTuple

from lightning_guard.checks.memory.sample.forks import Forks
from lightning_guard.compat import os_counters
from lightning_guard.compat.devices import DeviceMemory
from lightning_guard.compat.os_counters import UNREADABLE, Footprint, Heap, Pages
from lightning_guard.findings.fields import Phase

PageWalk = Literal["no", "if_cheap", "on_credit"]
"""Whether a reading may walk the workers' page tables. "on_credit" may overdraw the budget."""

SECONDS_PER_BYTE = 50e-12  # of a page walk, on a busy machine
CREDIT_SECONDS = 0.08


class CpuBudget:
    """The CPU seconds that may be spent: an initial amount, plus a share of the elapsed time."""

    def __init__(self, capital: float, share: float) -> None:
        self._balance, self._share = capital, share
        self._most = max(capital, 1.0)  # a long quiet stretch must not pay for a long stall
        self._updated = perf_counter()
        self.spent = 0.0

    def affords(self, seconds: float = 0.0) -> bool:
        now = perf_counter()
        earned = self._share * (now - self._updated)
        self._balance, self._updated = min(self._balance + earned, max(self._most, seconds)), now
        return self._balance >= seconds

    @contextmanager
    def spending(self, apart_from: "CpuBudget | None" = None) -> Iterator[None]:
        """Charge what a block costs, less what another budget pays for inside it."""

        def clock() -> float:
            return thread_time() - (apart_from.spent if apart_from else 0.0)

        began = clock()
        try:
            yield
        finally:
            cost = clock() - began
            self._balance, self.spent = self._balance - cost, self.spent + cost


class Moment(NamedTuple):
    """When a reading was taken. The counts go on across calls of `fit` and `validate`."""

    seconds: float
    phase: Phase
    steps: Counter[Phase]
    epochs: Counter[Phase]

    def since(self, then: "Moment") -> "Moment":
        """Return the seconds, steps and epochs that have passed since an earlier moment."""
        seconds = self.seconds - then.seconds
        return Moment(seconds, self.phase, self.steps - then.steps, self.epochs - then.epochs)

    @property
    def seconds_per_step(self) -> float | None:
        """The time of a training step, including its share of validation."""
        return self.seconds / self.steps["train"] if self.steps["train"] else None


class WorkerReading(NamedTuple):
    private: int
    files: int
    first_seen: Moment


@dataclass(frozen=True, slots=True)
class Reading:
    """Bytes and counts at one moment. `main` plus `in_workers` counts each page once.

    Attributes:
        left_behind: Pages that forked workers keep only because the main process wrote to them.
    """

    when: Moment
    footprint: Footprint
    heap: Heap | None
    objects: int
    shared: int
    files: int
    workers: Mapping[int, WorkerReading]
    device: DeviceMemory | None
    left_behind: int = 0

    @property
    def resident(self) -> int:
        return self.footprint.resident + self.shared

    @property
    def main(self) -> int:
        return self.resident + self.left_behind

    @property
    def in_workers(self) -> int:
        return sum(worker.private for worker in self.workers.values())

    @property
    def total(self) -> int:
        return self.main + self.in_workers


class _Sharing(NamedTuple):
    """What a walk of a worker's page tables found.

    Attributes:
        inherited: Its resident bytes that were not of its own making.
        wait: The seconds until another walk is worth taking; long if this one changed nothing.
    """

    inherited: int
    faulted: int | None = None
    taken: float = 0.0
    wait: float = 0.0


class Meter:
    """Reads the main process and its workers.

    A worker's private bytes are its resident bytes less those that it has inherited. The former are
    cheap. The latter take a walk of the page tables, so one worker stands for its family, the
    workers of one loader, and the figure is kept until the budget allows another walk.
    """

    def __init__(self) -> None:
        self.page_walks = CpuBudget(0.08, 0.0005)
        self._walks: dict[int, _Sharing] = {}
        self._last: dict[int, WorkerReading] = {}
        self._forks = Forks()
        self._segments = self._objects = (0, 0)

    def read(
        self,
        when: Moment,
        families: Sequence[Sequence[int]],
        device: DeviceMemory | None,
        *,
        walk: PageWalk,
        may_copy: bool,
    ) -> Reading | None:
        """Return a reading, or `None` if the system denies it.

        Args:
            may_copy: The workers read a large dataset of Python objects.
        """
        try:
            own, heap = os_counters.footprint(os.getpid()), os_counters.heap()
            files = os_counters.open_files(os.getpid())
            shared = max(own.shared, self._shared_segments(own) if families or own.shared else 0)
        except UNREADABLE:
            return None
        pids = {pid for family in families for pid in family}
        self._walks = {pid: each for pid, each in self._walks.items() if pid in pids}
        self._forks.update(pids, own, heap)
        workers = {pid: each for pid, each in self._last.items() if pid in pids}
        for family in sorted(families, key=lambda f: self._walks.get(f[0], _Sharing(0)).taken):
            with suppress(*UNREADABLE):
                self._update_walk(family, own, walk, may_copy, when.steps.total())
            for pid in family:
                with suppress(*UNREADABLE, KeyError):  # its last reading stands
                    resident = os_counters.footprint(pid).resident
                    private = max(resident - self._walks[pid].inherited, 0)
                    seen = workers[pid].first_seen if pid in workers else when
                    workers[pid] = WorkerReading(private, _files(pid), seen)
        self._last = workers
        objects, left_behind = self._small_objects(own, heap), self._forks.left_behind
        return Reading(when, own, heap, objects, shared, files, workers, device, left_behind)

    def _update_walk(
        self, family: Sequence[int], parent: Footprint, walk: PageWalk, may_copy: bool, steps: int
    ) -> None:
        pid = family[0]
        if pid in self._walks and walk == "no":
            return
        resident, faulted = os_counters.footprint(pid).resident, os_counters.faulted_bytes(pid)
        if pid not in self._walks:
            guess = min(parent.resident, resident) if os_counters.is_fork(pid) else 0
            self._walks |= dict.fromkeys(family, _Sharing(guess))
            if guess:
                self._forks.add(family, guess)
        last, now = self._walks[pid], perf_counter()
        if not (last.taken or may_copy):
            guessed = self._forks.guess_inherited(pid, resident, faulted)
            self._walks |= dict.fromkeys(family, last := _Sharing(guessed or last.inherited))
        # The more a walk costs, the more pages must have been touched since the last one.
        least = max(0.04 * (resident - 5e8), 1e6)
        # A page is copied by whichever side of the fork writes to it.
        by_both = faulted and faulted + (os_counters.faulted_bytes(os.getpid()) or 0)
        is_idle = by_both is not None and by_both - (last.faulted or -math.inf) < least
        if is_idle or now - last.taken < last.wait or (walk == "no" and self.page_walks.spent):
            return
        price = -CREDIT_SECONDS if walk == "on_credit" else resident * SECONDS_PER_BYTE
        if self.page_walks.affords(price):
            with self.page_walks.spending():
                pages, left_behind = os_counters.pages(pid), self._forks.left_behind
            # Short of memory, the kernel forgets what was touched, which would hide the copying.
            pages = Pages(pages.private) if may_copy else pages
            inherited = resident - self._forks.own_part(family, pages, resident, faulted, steps)
            change = max(abs(inherited - last.inherited), self._forks.left_behind - left_behind)
            wait = 3 * (now - last.taken) if last.taken and change < 1e6 else 0.0
            self._walks |= dict.fromkeys(family, _Sharing(inherited, by_both, now, wait))

    def _shared_segments(self, own: Footprint) -> int:
        """Parse the map of the address space only when its shared part may have changed much."""
        not_private = own.mapped - own.data
        if abs(not_private - self._segments[0]) >= 1e6:
            self._segments = not_private, os_counters.shared_segments()
        return self._segments[1]

    def _small_objects(self, own: Footprint, heap: Heap | None) -> int:
        """Count them, which visits every pool, only when their arenas may have changed."""
        if heap and abs((outside := own.data - sum(heap)) - self._objects[0]) >= 1e6:
            self._objects = outside, sys.getallocatedblocks()
        return self._objects[1]


def _files(pid: int) -> int:
    try:
        return os_counters.open_files(pid)
    except UNREADABLE:
        return 0
