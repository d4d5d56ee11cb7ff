"""Agreement between the processes of a run."""

import os
import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from lightning_guard.compat.private import own_store
from lightning_guard.engine import signals
from lightning_guard.engine.refusals import CannotRerun

T = TypeVar("T")

PATIENCE_SECONDS = 1800.0
"""As long as torch waits in a collective."""
_LARGEST_VALUE = 4 * 2**20  # a TCPStore takes twice that
_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 0.01
_FAILED = "failed"


class OtherRankFailed(BaseException):
    """The check has failed elsewhere. Only the code that switches it off may catch this."""


class AllRanksKnow(OtherRankFailed):
    """The news came with a reduction, so no rank will start another."""


class Ranks:
    """One check's line to the other processes. In a single process everything is free.

    Messages go through the store by which torch has connected the ranks. So they need no group of
    their own, cannot pair with a collective of the user's, and a failed rank need not answer.

    Args:
        name: The same on all ranks, and used by no other `Ranks`.
    """

    def __init__(self, rank: int = 0, world_size: int = 1, name: str = "") -> None:
        connected = world_size > 1 and dist.is_available() and dist.is_initialized()
        self.rank = rank
        self.world_size = world_size if connected else 1
        self.reductions = 0
        self._name, self._rounds, self._last_heard = name, 0, 0.0
        self._stale: list[str] = []
        self._connection: Any = None

    def maximum(self, values: torch.Tensor) -> torch.Tensor:
        """Reduce a tensor on the training device in place, without reading it. A collective."""
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
            self.reductions += 1
        return values

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Like `maximum`, for the sum."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's picklable value, in rank order.

        Raises:
            OtherRankFailed: Some rank has called `fail`.
        """
        if self.world_size == 1:
            return [value]
        keys = self._post(value)
        self._wait(lambda: self._store.check(keys))
        return self._collect(keys)

    def meet(self, value: T) -> list[T] | None:
        """Like `gather`, but return `None` on every rank if one had a signal and could not wait."""
        keys, outcome = self._post(value), f"{self._rounds}/outcome"
        self._wait(lambda: signals.is_overdue() or self._store.check(keys))
        proposal = "met" if self._store.check(keys) else "called off"
        if self._store.compare_set(outcome, "", proposal) != b"met":
            return None
        values = self._collect(keys)
        self._stale += [outcome] * (self.rank == 0)
        return values

    def first(self, value: T) -> T:
        """Return rank zero's value."""
        return cast(T, self.gather(value if self.rank == 0 else None)[0])

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def on_every_rank(self, action: Callable[[], T]) -> T:
        """Return the result, or raise on all ranks if it raises on one, so that none waits."""
        try:
            result = action()
        except CannotRerun as refusal:
            self.gather(refusal)
            raise
        except Exception as error:
            self.gather(CannotRerun(f"rank {self.rank} failed with {error!r}"))
            raise
        if refusal_elsewhere := next(filter(None, self.gather(None)), None):
            raise refusal_elsewhere
        return result

    def fail(self, reason: str) -> None:
        """Tell the other ranks that this one will send nothing more."""
        if self.world_size > 1:
            with suppress(RuntimeError):  # the store has gone with rank zero
                self._store.compare_set(_FAILED, "", f"on rank {self.rank}, {reason}")

    def failure(self) -> str | None:
        has_failed = self.world_size > 1 and self._store.check([_FAILED])
        return self._store.get(_FAILED).decode() if has_failed else None

    def raise_if_failed(self) -> None:
        if failure := self.failure():
            raise OtherRankFailed(failure)

    @contextmanager
    def watchdog(self, timeout: float, on_timeout: Callable[[], None]) -> Iterator[None]:
        """Run `on_timeout` and exit the process after `timeout` seconds without a message.

        Python cannot interrupt a rank that is stuck in native code.
        """
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(self._last_heard + timeout - monotonic()):
                if monotonic() >= self._last_heard + timeout:
                    try:
                        on_timeout()
                    finally:
                        os._exit(1)

        if self.world_size > 1:
            self._last_heard = monotonic()
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()

    @property
    def _store(self) -> Any:
        if self._connection is None:
            self._connection = own_store(f"lightning_guard/{self._name}")
        return self._connection

    def _post(self, value: object) -> list[str]:
        """Store a value in pieces, and return the keys under which the ranks count theirs."""
        content = pickle.dumps(value)
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.world_size)]
        starts = range(0, len(content), _LARGEST_VALUE)
        pieces = [f"{keys[self.rank]}/{piece}" for piece in range(len(starts))]
        for piece, start in zip(pieces, starts, strict=True):
            self._store.set(piece, content[start : start + _LARGEST_VALUE])
        self._store.set(keys[self.rank], str(len(pieces)))
        self._own = [keys[self.rank], *pieces]
        return keys

    def _collect(self, keys: list[str]) -> list[Any]:
        store, read = self._store, f"{self._rounds}/read"
        counts = zip(keys, map(int, store.multi_get(keys)), strict=True)
        pieces = [[f"{key}/{piece}" for piece in range(count)] for key, count in counts]
        contents = [b"".join(map(store.get, each)) for each in pieces]
        # Every rank has posted in this round, so none is still reading the one before.
        for key in self._stale:
            store.delete_key(key)
        self._stale = self._own + [read] * (self.rank == 0)
        store.add(read, 1)
        if self.rank == 0:  # it usually hosts the store, and may be about to exit
            self._wait(lambda: store.add(read, 0) == self.world_size or signals.is_overdue())
        self._last_heard = monotonic()
        return [pickle.loads(content) for content in contents]

    def _wait(self, is_over: Callable[[], bool]) -> None:
        began = monotonic()
        while not is_over():
            if self._store.check([_FAILED]) and not is_over():
                self.raise_if_failed()
            if (waited := monotonic() - began) > PATIENCE_SECONDS:
                raise TimeoutError(f"another rank did not answer in {PATIENCE_SECONDS:.0f} s")
            signals.deliver()
            sleep(min(_SHORTEST_NAP + waited / 10, _LONGEST_NAP))
