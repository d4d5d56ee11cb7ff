"""Carry to rank zero what another rank has found on its own. That rank never waits."""

import pickle
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import torch.distributed as dist

from lightning_guard.compat.private import own_store
from lightning_guard.findings.finding import Finding

_NAP_SECONDS = 0.005


class Mailbox:
    """Lies in the store by which torch has connected the ranks, which goes when its host exits."""

    def __init__(self, rank: int, world_size: int, name: str) -> None:
        self._rank, self._others, self._name = rank, world_size - 1, name
        self._read = self._meetings = 0
        self._store: Any = None

    def open(self) -> None:
        """Hold on to the store, which the user's code may let go of before the call has ended."""
        if self._others and dist.is_available() and dist.is_initialized():
            with suppress(Exception):  # `meet` then counts the others as silent
                self._store = own_store(f"lightning_guard/{self._name}")

    def close(self) -> None:
        self._store = None

    def post(self, finding: Finding) -> None:
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(f"letter/{self._store.add('letters', 1)}", pickle.dumps(finding))

    def collect(self) -> list[Finding]:
        """Return on rank zero what has come since the last time."""
        letters = []
        with suppress(RuntimeError):
            while self._store is not None and self._rank == 0:
                if not self._store.check([key := f"letter/{self._read + 1}"]):
                    break
                letters.append(pickle.loads(self._store.get(key)))
                self._read += 1
        return letters

    def first(self, key: str, text: str) -> str | None:
        """Offer a text, and return the one that was offered first. `None` if the store is gone."""
        if self._store is None:
            return text
        with suppress(RuntimeError):
            return str(self._store.compare_set(key, "", text).decode())
        return None

    def put(self, key: str, value: object) -> None:
        """Replace what this rank has to say under a key."""
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(f"{key}/{self._rank}", pickle.dumps(value))

    def get(self, key: str, rank: int) -> Any:
        with suppress(RuntimeError):
            if self._store is not None and self._store.check([f"{key}/{rank}"]):
                return pickle.loads(self._store.get(f"{key}/{rank}"))
        return None

    def wait_for(self, key: str, rank: int, seconds: float) -> None:
        """Wait until a rank has `put` a key, or the store is gone."""
        deadline = monotonic() + seconds
        with suppress(RuntimeError):
            while (
                self._store and not self._store.check([f"{key}/{rank}"]) and monotonic() < deadline
            ):
                sleep(_NAP_SECONDS)

    def meet(self, seconds: float) -> int:
        """Say that this rank has no more to post. Rank zero returns how many did not, in time."""
        self._meetings += 1
        key, deadline, missing = f"done/{self._meetings}", monotonic() + seconds, self._others
        if self._store is None:
            return missing
        with suppress(RuntimeError):
            if self._rank:
                self._store.add(key, 1)
                return 0
            while (missing := self._others - self._store.add(key, 0)) and monotonic() < deadline:
                sleep(_NAP_SECONDS)
        return missing
