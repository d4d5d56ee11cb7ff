"""Collect every part's scalars, and send them to the loggers in one call."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from lightning.pytorch import Trainer

from lightning_guard.engine.readback import PendingRead
from lightning_guard.findings.outputs import Outputs
from lightning_guard.hosts.trainer.private import (
    after_logging,
    is_accumulating,
    is_logging_step,
    logger_step,
)

_Copies = list[tuple[Sequence[str], PendingRead]]


class Outbox:
    """Sends after the first step, on logging steps, and when an epoch or a Trainer's call ends."""

    def __init__(self, trainer: Callable[[], Trainer], outputs: Outputs) -> None:
        self._trainer, self._tolerating = trainer, outputs.tolerating
        self._scalars: dict[str, float] = {}
        self._copies: _Copies = []
        self._sealed: deque[tuple[int, dict[str, float], _Copies]] = deque()
        self._is_urgent = False
        self._users = 0
        self._hooks = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Follow the Trainer's logging for as long as any part has this open."""
        trainer = self._trainer()
        self._users += 1
        if self._users == 1 and trainer.loggers and trainer.is_global_zero:
            self._is_urgent = True
            self._hooks.callback(self.send)
            self._hooks.enter_context(after_logging(trainer, self._end_batch, self.send))
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._hooks.close()

    def add(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        self._scalars.update(scalars)
        self._is_urgent |= urgent

    def add_later(self, tags: Sequence[str], copy: PendingRead) -> None:
        """Take values that are still on a device. The others wait for them."""
        self._copies.append((tags, copy))

    def send(self) -> None:
        """Send everything, and wait for the device if need be."""
        self._seal()
        while self._sealed:
            self._post(*self._sealed.popleft())

    def _end_batch(self) -> None:
        trainer = self._trainer()
        if (self._is_urgent or is_logging_step(trainer)) and not is_accumulating(trainer):
            self._is_urgent = False
            self._seal()
        while self._sealed and all(copy.has_arrived for _, copy in self._sealed[0][2]):
            self._post(*self._sealed.popleft())

    def _seal(self) -> None:
        if self._scalars or self._copies:
            self._sealed.append((logger_step(self._trainer()), self._scalars, self._copies))
            self._scalars, self._copies = {}, []

    def _post(self, step: int, scalars: dict[str, float], copies: _Copies) -> None:
        with self._tolerating("could not read its scalars from the device"):
            for tags, copy in copies:
                scalars.update(zip(tags, copy.read(), strict=True))
        for logger in self._trainer().loggers:
            with self._tolerating(f"could not log to {type(logger).__name__}"):
                logger.log_metrics(dict(scalars), step=step)
