"""The ranks agree on whose exception came first. Later ones are usually broken connections."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning_guard.engine.mailbox import Mailbox


class FirstFailure:
    """The first exception on any rank during one call of the host, such as a `fit`."""

    def __init__(self, mailbox: Mailbox, rank: int, call: int) -> None:
        self._mailbox, self._key, self._own = mailbox, f"failure/{call}", f" on rank {rank}"
        self._first: str | None = None

    def agree(self, error: str) -> str | None:
        """Offer this rank's exception. Return the first one with its rank, if that is known."""
        self._first = self._first or self._mailbox.first(self._key, error.rstrip(".") + self._own)
        return self._first

    @contextmanager
    def explaining(self) -> Iterator[bool]:
        """Yield whether the first exception is this rank's.

        A later rank waits until the first has left this context. Once any rank exits, the launcher
        kills the others.
        """
        if self._first and self._first.endswith(self._own):
            try:
                yield True
            finally:
                self._mailbox.arrive(f"{self._key}/explained")
        else:
            if self._first:
                self._mailbox.wait_for(f"{self._key}/explained", 1)
            yield False
