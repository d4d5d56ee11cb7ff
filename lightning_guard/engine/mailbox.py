"""Carry to rank zero what another rank has found on its own. That rank never waits."""

import pickle
from contextlib import suppress
from functools import cached_property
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

    def post(self, finding: Finding) -> None:
        if self._is_connected:
            with suppress(RuntimeError):
                self._store.set(f"letter/{self._store.add('letters', 1)}", pickle.dumps(finding))

    def collect(self) -> list[Finding]:
        """Return on rank zero what has come since the last time."""
        letters = []
        with suppress(RuntimeError):
            while self._is_connected and self._rank == 0:
                if not self._store.check([key := f"letter/{self._read + 1}"]):
                    break
                letters.append(pickle.loads(self._store.get(key)))
                self._read += 1
        return letters

    def meet(self, seconds: float) -> int:
        """Say that this rank has no more to post. Rank zero returns how many did not, in time."""
        self._meetings += 1
        key, deadline, missing = f"done/{self._meetings}", monotonic() + seconds, self._others
        if not self._is_connected:
            return 0
        with suppress(RuntimeError):
            if self._rank:
                self._store.add(key, 1)
                return 0
            while (missing := self._others - self._store.add(key, 0)) and monotonic() < deadline:
                sleep(_NAP_SECONDS)
        return missing

    @property
    def _is_connected(self) -> bool:
        return self._others > 0 and dist.is_available() and dist.is_initialized()

    @cached_property
    def _store(self) -> Any:
        return own_store(f"lightning_guard/{self._name}")
