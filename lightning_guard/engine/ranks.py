"""Agreement between the processes of a run."""

import functools
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lightning_guard.engine.exchange import CalledOff, Exchange
from lightning_guard.engine.exchange import OtherRankFailed as OtherRankFailed
from lightning_guard.engine.refusals import CannotRerun

T = TypeVar("T")
Answer = TypeVar("Answer")


class Ranks:
    """One check's connection to the other processes. In a single process it costs nothing.

    Messages go through the store by which torch has connected the ranks. So they need no group of
    their own, cannot pair with a collective of the user's, and a failed rank need not answer.
    What a rank sends and reads does not grow with the world size, except in `consult` and `gather`.
    Values must be picklable. A method that waits raises `OtherRankFailed` once a rank has failed.

    Args:
        name: The same on all ranks, and used by no other `Ranks`.
    """

    def __init__(self, rank: int = 0, world_size: int = 1, name: str = "") -> None:
        connected = world_size > 1 and dist.is_available() and dist.is_initialized()
        self.rank = rank
        self.world_size = world_size if connected else 1
        self._exchange = Exchange(rank, self.world_size, name)

    def maximum(self, values: torch.Tensor) -> torch.Tensor:
        """Reduce a tensor on the training device in place, without reading it. A collective."""
        if self.world_size > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Like `maximum`, for the sum."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """Return all ranks' values, combined in rank order by an associative function."""
        if self.world_size == 1:
            return value
        return self._exchange.through_tree(value, functools.partial(functools.reduce, combine))

    def mean(self, value: Any) -> Any:
        return self.reduce(value, operator.add) / self.world_size

    def any(self, flag: bool) -> bool:
        return self.reduce(bool(flag), operator.or_)

    def first(self, value: T) -> T:
        """Return rank zero's value."""
        return self.reduce([value] if self.rank == 0 else [], operator.add)[0]

    def first_given(self, value: T | None) -> T | None:
        """Return the value of the lowest rank that has one."""
        return self.reduce(value, lambda lower, higher: higher if lower is None else lower)

    def are_equal(self, value: object) -> bool:
        return bool(self.reduce([value], _if_equal))

    def meet(self, place: object) -> bool:
        """Like `are_equal`, but false on every rank if one had a signal and could not wait."""
        if self.world_size == 1:
            return True
        merge = functools.partial(functools.reduce, _if_equal)
        try:
            return bool(self._exchange.through_tree([place], merge, yields_to_signals=True))
        except CalledOff:
            return False

    def consult(self, value: T, answer: Callable[[list[T]], Sequence[Answer]]) -> Answer:
        """Return this rank's part of the answer that rank zero gives to all the values.

        Rank zero reads a value from every rank, so keep them small.
        """
        if self.world_size == 1:
            return answer([value])[0]
        return self._exchange.through_first(value, answer)

    def collect(self, value: T) -> list[T]:
        """Return every rank's value on rank zero, in rank order, and nothing on the others."""
        values: list[T] = []

        def keep(everyones: list[T]) -> list[None]:
            values.extend(everyones)
            return [None] * len(everyones)

        self.consult(value, keep)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on every rank. That is too slow for a healthy run."""
        return self.reduce([value], operator.add)

    def on_every_rank(self, action: Callable[[], T]) -> T:
        """Return the result, or raise on all ranks if it raises on one, so that none waits."""
        try:
            result = action()
        except CannotRerun as refusal:
            self.first_given(refusal)
            raise
        except Exception as error:
            self.first_given(CannotRerun(f"rank {self.rank} failed with {error!r}"))
            raise
        if refusal_elsewhere := self.first_given(None):
            raise refusal_elsewhere
        return result

    def fail(self, reason: str) -> None:
        """Tell the other ranks that this one will send nothing more."""
        if self.world_size > 1:
            self._exchange.fail(f"on rank {self.rank}, {reason}")

    def raise_if_failed(self) -> None:
        if self.world_size > 1 and (failure := self._exchange.failure()):
            raise OtherRankFailed(failure)

    @contextmanager
    def watchdog(self, timeout: float, on_timeout: Callable[[], None]) -> Iterator[None]:
        """Run `on_timeout` and exit the process after `timeout` seconds without a message.

        Python cannot interrupt a rank that is stuck in native code.
        """
        finished, exchange = threading.Event(), self._exchange

        def watch() -> None:
            while not finished.wait(exchange.last_heard + timeout - monotonic()):
                if monotonic() >= exchange.last_heard + timeout:
                    try:
                        on_timeout()
                    finally:
                        os._exit(1)

        if self.world_size > 1:
            exchange.last_heard = monotonic()
            threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()


def _if_equal(first: list[object], second: list[object]) -> list[object]:
    """Each list holds the value that its ranks share, or nothing."""
    return first if first == second else []
