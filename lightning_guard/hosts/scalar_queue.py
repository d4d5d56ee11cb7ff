"""Collect every part's scalars, and send them to the loggers in one call."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.findings.outputs import Outputs

_Copies = list[tuple[Sequence[str], QueuedCopy]]


class ScalarQueue:
    """Sends after the first step, and then when it is told to.

    Args:
        step: Returns the step under which loggers file this batch.
    """

    def __init__(
        self, loggers: Callable[[], Sequence[Any]], step: Callable[[], int], outputs: Outputs
    ) -> None:
        self._loggers, self._step, self._tolerating = loggers, step, outputs.tolerating
        self._scalars: dict[str, float] = {}
        self._copies: _Copies = []
        self._sealed: deque[tuple[int, dict[str, float], _Copies]] = deque()
        self._is_urgent = True

    def add(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        self._scalars.update(scalars)
        self._is_urgent |= urgent

    def add_later(self, tags: Sequence[str], copy: QueuedCopy) -> None:
        """Take values that are still on a device. The others wait for them."""
        self._copies.append((tags, copy))

    def send(self) -> None:
        """Send everything, and wait for the device if need be."""
        self._seal()
        while self._sealed:
            self._post(*self._sealed.popleft())

    def end_batch(self, *, is_logging_step: bool, is_accumulating: bool) -> None:
        """Send what is due and has arrived."""
        if (self._is_urgent or is_logging_step) and not is_accumulating:
            self._is_urgent = False
            self._seal()
        while self._sealed and all(copy.has_arrived for _, copy in self._sealed[0][2]):
            self._post(*self._sealed.popleft())

    def _seal(self) -> None:
        if self._scalars or self._copies:
            self._sealed.append((self._step(), self._scalars, self._copies))
            self._scalars, self._copies = {}, []

    def _post(self, step: int, scalars: dict[str, float], copies: _Copies) -> None:
        with self._tolerating("could not read its scalars from the device"):
            for tags, copy in copies:
                scalars.update(zip(tags, copy.read(), strict=True))
        for logger in self._loggers():
            with self._tolerating(f"could not log to {type(logger).__name__}"):
                logger.log_metrics(dict(scalars), step=step)
