"""Collect every part's scalars, and send them to the loggers in one call."""

from collections import deque
from collections.abc import Mapping, Sequence

from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy

_Copies = list[tuple[Sequence[str], QueuedCopy]]


class ScalarQueue:
    """Sends after the first step, on logging steps, and whenever `send` is called.

    Attributes:
        is_urgent: The next batch that makes an update sends, even if it is no logging step.
    """

    def __init__(self, host: Host) -> None:
        self._host, self.is_urgent = host, True
        self._scalars: dict[str, float] = {}
        self._copies: _Copies = []
        self._sealed: deque[tuple[int, dict[str, float], _Copies]] = deque()

    def add(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        self._scalars.update(scalars)
        self.is_urgent |= urgent

    def add_later(self, tags: Sequence[str], copy: QueuedCopy) -> None:
        """Take values that are still on a device. The others wait for them."""
        self._copies.append((tags, copy))

    def send(self) -> None:
        """Send everything, and wait for the device if need be."""
        self._seal()
        while self._sealed:
            self._post(*self._sealed.popleft())

    def end_batch(self) -> None:
        """Send what is due and has arrived."""
        if (self.is_urgent or self._host.is_logging_step) and not self._host.is_accumulating:
            self.is_urgent = False
            self._seal()
        while self._sealed and all(copy.has_arrived for _, copy in self._sealed[0][2]):
            self._post(*self._sealed.popleft())

    def _seal(self) -> None:
        if self._scalars or self._copies:
            self._sealed.append((self._host.logger_step, self._scalars, self._copies))
            self._scalars, self._copies = {}, []

    def _post(self, step: int, scalars: dict[str, float], copies: _Copies) -> None:
        with self._host.outputs.tolerating("could not read its scalars from the device"):
            for tags, copy in copies:
                scalars.update(zip(tags, copy.read(), strict=True))
        for logger in self._host.loggers:
            with self._host.outputs.tolerating(f"could not log to {type(logger).__name__}"):
                logger.log_metrics(dict(scalars), step=step)
