"""Messages between the ranks for which the sender does not wait."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import torch.distributed as dist

from lightning_guard.compat.private import own_store
from lightning_guard.findings.finding import Finding

_NAP_SECONDS, _SECONDS_FOR_OTHER_RANKS = 0.005, 20.0


class Mailbox:
    """Uses the store by which torch has connected the ranks.

    That store goes when the rank that hosts it exits. Messages are then lost, and nothing raises.
    """

    def __init__(self, rank: int, world_size: int, name: str) -> None:
        self._rank, self._others, self._name = rank, world_size - 1, name
        self._read = 0
        self._store: Any = None

    def open(self) -> None:
        """Hold on to the store, which the user's code may let go of before the call has ended."""
        if self._others and dist.is_available() and dist.is_initialized():
            with suppress(Exception):  # `wait_for` then counts the others as silent
                self._store = own_store(f"lightning_guard/{self._name}")

    def close(self) -> None:
        self._store = None

    def post(self, finding: Finding) -> None:
        """Send a finding to rank zero."""
        self._ask("set", f"letter/{self._ask('add', 'letters', 1)}", pickle.dumps(finding))

    def collect(self) -> Iterator[Finding]:
        """Yield on rank zero the findings that have come since the last time."""
        while self._rank == 0 and (finding := self.get("letter", self._read + 1)):
            self._read += 1
            yield finding

    def first(self, key: str, text: str) -> str | None:
        """Offer a text, and return the one that was offered first. `None` if the store is gone."""
        if self._store is None:
            return text
        return (answer := self._ask("compare_set", key, "", text)) and answer.decode()

    def put(self, key: str, value: object) -> None:
        """Replace what this rank has to say under a key."""
        self._ask("set", f"{key}/{self._rank}", pickle.dumps(value))

    def get(self, key: str, rank: int) -> Any:
        content = self._ask("check", [f"{key}/{rank}"]) and self._ask("get", f"{key}/{rank}")
        return pickle.loads(content) if content else None

    def arrive(self, place: str) -> None:
        self._ask("add", place, 1)

    def wait_for(self, place: str, ranks: int) -> int:
        """Wait until so many ranks have called `arrive`. Return how many did not do so in time."""
        deadline = monotonic() + _SECONDS_FOR_OTHER_RANKS
        while (arrived := self._ask("add", place, 0)) is not None:
            if arrived >= ranks or monotonic() > deadline:
                return ranks - arrived
            sleep(_NAP_SECONDS)
        return ranks

    def _ask(self, method: str, *args: Any) -> Any:
        if (store := self._store) is not None:
            with suppress(RuntimeError):
                return getattr(store, method)(*args)
        return None
