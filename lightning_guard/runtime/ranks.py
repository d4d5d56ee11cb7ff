"""Agreement between the processes of a run."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from time import monotonic
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


class Ranks:
    """The processes of a run. Every method is a collective, and free in a single process."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        connected = world_size > 1 and dist.is_available() and dist.is_initialized()
        self.rank = rank
        self.world_size = world_size if connected else 1
        self._side_group: Any = None
        self._group: Any = None
        self._last_heard = 0.0

    def maximum(self, values: torch.Tensor) -> torch.Tensor:
        """Reduce a tensor on the training device in place, without reading it."""
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's picklable value, in rank order."""
        if self.world_size == 1:
            return [value]
        values = [value] * self.world_size
        dist.all_gather_object(values, value, group=self._group)
        self._last_heard = monotonic()
        return values

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    @contextmanager
    def conference(self, timeout: float, on_timeout: Callable[[], None]) -> Iterator[None]:
        """Hold a phase in which the ranks rerun user code that may contain collectives.

        `gather` moves to a group of its own, so that a rank whose rerun failed halfway cannot pair
        with another rank's collective. The others would then wait for ever, inside a call that
        Python cannot interrupt: after `timeout` seconds without a `gather`, `on_timeout` runs and
        the process exits.
        """
        if self.world_size == 1 or self._group is not None:
            yield
            return

        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(self._last_heard + timeout - monotonic()):
                if monotonic() >= self._last_heard + timeout:
                    try:
                        on_timeout()
                    finally:
                        os._exit(1)

        self._last_heard = monotonic()
        threading.Thread(target=watch, daemon=True).start()
        try:
            if self._side_group is None:
                # Where gloo cannot connect the ranks, their usual group has to do.
                with suppress(RuntimeError, ValueError):
                    # Its own limit is never reached: the watchdog fires first.
                    self._side_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
            self._group = self._side_group
            yield
        finally:
            self._group = None
            finished.set()
