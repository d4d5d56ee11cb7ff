"""Rounds of messages between the ranks, through the store by which torch has connected them."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from time import monotonic, sleep
from typing import Any, NamedTuple

from lightning_guard.compat.private import own_store
from lightning_guard.engine import signals

_LARGEST_VALUE = 4 * 2**20  # a TCPStore takes twice that
_SHORTEST_NAP, _LONGEST_NAP = 5e-5, 0.01
_FAILED = "failed"
_CALLED_OFF = b"called off"

Merge = Callable[[list[Any]], Any]


class OtherRankFailed(BaseException):
    """The check has failed elsewhere. Only the code that switches it off may catch this."""


class CalledOff(Exception):
    """Raised on every rank when one of them has to handle a signal and cannot wait."""


class _Raised(NamedTuple):
    """Travels in place of a value that could not be merged, so that all ranks raise."""

    error: Exception


class Exchange:
    """In a round, values flow to rank zero, and then its answer flows back.

    So a round ends for all ranks or for none, and no rank acts on what another has not heard.

    Attributes:
        last_heard: When the latest round ended, by `time.monotonic`.
    """

    def __init__(self, rank: int, world_size: int, name: str) -> None:
        self._rank, self._world_size, self._name = rank, world_size, name
        self.rounds, self.last_heard = 0, 0.0

    def through_tree(self, value: Any, merge: Merge, *, yields_to_signals: bool = False) -> Any:
        """Return all values merged, in rank order. No rank reads more than three messages.

        Raises:
            CalledOff: Only if it `yields_to_signals`.
        """
        number, children = self._new_round(), _children(self._rank, self._world_size)
        written = self._pass_on(number, value, children, merge, yields_to_signals)
        return self._leave(number, self._get(f"{number}/answer")[0], written)

    def through_first(self, value: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Rank zero reads every value, and gives each rank an `answer` of its own."""
        number, written = self._new_round(), []

        def hand_out(values: list[Any]) -> None:
            for rank, each in zip(range(self._world_size), answer(values), strict=True):
                written.extend(self._put(f"{number}/to/{rank}", each))

        if self._rank:
            self._pass_on(number, value, (), lambda _: value)
        else:
            written.extend(self._pass_on(number, value, range(1, self._world_size), hand_out))
        raised = self._get(f"{number}/answer")[0]
        return self._leave(number, raised or self._get(f"{number}/to/{self._rank}")[0], written)

    def fail(self, reason: str) -> None:
        with suppress(RuntimeError):  # the store has gone with rank zero
            self._store.compare_set(_FAILED, "", reason)

    def failure(self) -> str | None:
        return self._store.get(_FAILED).decode() if self._store.check([_FAILED]) else None

    @cached_property
    def _store(self) -> Any:
        return own_store(f"lightning_guard/{self._name}")

    def _new_round(self) -> int:
        """Number a round. A signal handler may run another round in the middle of this one."""
        self.rounds += 1
        return self.rounds

    def _pass_on(
        self,
        number: int,
        value: Any,
        senders: Sequence[int],
        merge: Merge,
        yields_to_signals: bool = False,
    ) -> list[str]:
        """Send on our value and the `senders`', and await the answer. Return the keys written."""
        store, answer, written = self._store, f"{number}/answer", []
        keys = [f"{number}/from/{rank}" for rank in senders]

        def is_called_off() -> bool:
            if yields_to_signals and signals.is_overdue():
                store.compare_set(answer, "", _CALLED_OFF)
            return yields_to_signals and store.check([answer]) and store.get(answer) == _CALLED_OFF

        if keys:
            self._wait(lambda: store.check(keys) or is_called_off())
        if not is_called_off():
            merged = _merged([value, *map(self._pop, keys)], merge)
            written = self._put(f"{number}/from/{self._rank}" if self._rank else answer, merged)
        self._wait(lambda: store.check([answer]) or is_called_off())
        if is_called_off():
            raise CalledOff
        return written

    def _leave(self, number: int, answer: Any, written: list[str]) -> Any:
        """Rank zero stays until all have read: it may host the store, and be about to exit."""
        store, readers = self._store, f"{number}/readers"
        store.add(readers, 1)

        def have_all_read() -> bool:
            return store.add(readers, 0) == self._world_size

        if self._rank == 0:
            with suppress(OtherRankFailed):  # the next round tells all ranks at once
                self._wait(lambda: have_all_read() or signals.is_overdue())
            if have_all_read():
                for key in (*written, readers):
                    store.delete_key(key)
        self.last_heard = monotonic()
        if isinstance(answer, _Raised):
            raise answer.error
        return answer

    def _put(self, key: str, value: object) -> list[str]:
        """Store a value in pieces and return their keys. A round that is called off stays so."""
        content = pickle.dumps(value)
        starts = range(0, len(content), _LARGEST_VALUE)
        pieces = [f"{key}/{piece}" for piece in range(len(starts))]
        for piece, start in zip(pieces, starts, strict=True):
            self._store.set(piece, content[start : start + _LARGEST_VALUE])
        self._store.compare_set(key, "", str(len(pieces)))
        return [key, *pieces]

    def _get(self, key: str) -> tuple[Any, list[str]]:
        """Return a value, and all the keys that hold it."""
        pieces = [f"{key}/{piece}" for piece in range(int(self._store.get(key)))]
        return pickle.loads(b"".join(map(self._store.get, pieces))), [key, *pieces]

    def _pop(self, key: str) -> Any:
        value, keys = self._get(key)
        for each in keys:
            self._store.delete_key(each)
        return value

    def _wait(self, is_over: Callable[[], bool]) -> None:
        # The store has the timeout that the user has given the process group.
        began, timeout = monotonic(), self._store.timeout.total_seconds()
        while not is_over():
            if (failure := self.failure()) and not is_over():
                raise OtherRankFailed(failure)
            if (waited := monotonic() - began) > timeout:
                raise TimeoutError(f"another rank did not answer in {timeout:.0f} s")
            signals.deliver()
            sleep(min(_SHORTEST_NAP + waited / 10, _LONGEST_NAP))


def _children(rank: int, world_size: int) -> list[int]:
    """Return a rank's children in a binary tree whose subtrees hold consecutive ranks.

    >>> [_children(rank, 7) for rank in range(7)]
    [[1, 4], [2, 3], [], [], [5, 6], [], []]
    """
    head, end = 0, world_size
    while True:
        middle = (head + end + 2) // 2
        if head == rank:
            return [child for child in (head + 1, middle) if child < end]
        head, end = (head + 1, middle) if rank < middle else (middle, end)


def _merged(values: list[Any], merge: Merge) -> Any:
    raised = next((value for value in values if isinstance(value, _Raised)), None)
    try:
        return raised or merge(values)
    except Exception as error:
        return _Raised(error)
