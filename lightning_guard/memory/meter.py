"""Readings of a rank's process tree, taken within a time budget."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import NamedTuple

from lightning_guard.findings.finding import Phase
from lightning_guard.memory import counters
from lightning_guard.memory.counters import UNREADABLE, Footprint, Heap
from lightning_guard.runtime.devices import DeviceMemory

SECONDS_PER_BYTE = 15e-12


class Budget:
    """CPU seconds that may be spent: a start capital, and a share of the time that passes."""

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
    def spending(self, apart_from: "Budget | None" = None) -> Iterator[None]:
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
    steps: Mapping[Phase, int]
    epochs: Mapping[Phase, int]


class WorkerReading(NamedTuple):
    private: int
    files: int
    first_seen: Moment


@dataclass(frozen=True, slots=True)
class Reading:
    """Bytes and counts at one moment. `main` plus `in_workers` counts each page once."""

    when: Moment
    footprint: Footprint
    heap: Heap | None
    objects: int
    shared: int
    files: int
    workers: Mapping[int, WorkerReading]
    device: DeviceMemory | None

    @property
    def main(self) -> int:
        return self.footprint.resident + self.shared

    @property
    def in_workers(self) -> int:
        return sum(worker.private for worker in self.workers.values())

    @property
    def total(self) -> int:
        return self.main + self.in_workers


class _Exact(NamedTuple):
    """A worker's private bytes, and its resident ones at that time."""

    private: int
    resident: int
    taken: float


class Meter:
    """Reads the main process and its workers."""

    def __init__(self) -> None:
        self.page_walks = Budget(0.12, 0.001)
        self._exact: dict[int, _Exact] = {}
        self._last: dict[int, WorkerReading] = {}
        self._segments = (0, 0)

    def read(
        self, when: Moment, pids: set[int], device: DeviceMemory | None, *, exact: bool
    ) -> Reading | None:
        """Return a reading, or `None` if the system denies it.

        Args:
            exact: Walk the workers' page tables, as far as the budget goes. Otherwise their
                private bytes are carried forward by the change in their resident bytes.
        """
        self._exact = {pid: each for pid, each in self._exact.items() if pid in pids}
        try:
            own = counters.footprint(os.getpid())
            files = counters.open_files(os.getpid())
            shared = max(own.shared, self._shared_segments(own) if pids or own.shared else 0)
        except UNREADABLE:
            return None
        workers = {pid: each for pid, each in self._last.items() if pid in pids}
        for pid in sorted(pids, key=lambda pid: self._exact.get(pid, _Exact(0, 0, 0)).taken):
            with suppress(*UNREADABLE):
                seen = workers[pid].first_seen if pid in workers else when
                workers[pid] = WorkerReading(self._private(pid, own, exact), _files(pid), seen)
        self._last = workers
        heap, objects = counters.heap(), sys.getallocatedblocks()
        return Reading(when, own, heap, objects, shared, files, workers, device)

    def _private(self, pid: int, parent: Footprint, exact: bool) -> int:
        resident = counters.footprint(pid).resident
        # The walk also covers some 100 MB of libraries.
        if exact and self.page_walks.affords((resident + 1e8) * SECONDS_PER_BYTE):
            with suppress(*UNREADABLE), self.page_walks.spending():
                self._exact[pid] = _Exact(counters.private_bytes(pid), resident, perf_counter())
        if pid not in self._exact:
            inherited = min(parent.resident, resident) if _is_fork(pid) else 0
            self._exact[pid] = _Exact(resident - inherited, resident, 0.0)
        private, then, _ = self._exact[pid]
        return max(private + resident - then, 0)

    def _shared_segments(self, own: Footprint) -> int:
        """Parse the map of the address space only when its shared part may have changed."""
        if (not_private := own.mapped - own.data) != self._segments[0]:
            self._segments = not_private, counters.shared_segments()
        return self._segments[1]


def _files(pid: int) -> int:
    try:
        return counters.open_files(pid)
    except UNREADABLE:
        return 0


def _is_fork(pid: int) -> bool:
    """Say whether a child still runs this process's image, by the address of its stack."""
    if not counters.HAS_PROC:
        return False
    stats = (counters.read_file(f"/proc/{name}/stat") for name in (pid, "self"))
    child, own = (stat.rpartition(b")")[2].split()[25] for stat in stats)
    return child == own
