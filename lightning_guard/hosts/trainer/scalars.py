"""Send our scalars when the Trainer sends the user's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from lightning.pytorch import Trainer

from lightning_guard.findings.outputs import Outputs
from lightning_guard.hosts.scalar_queue import ScalarQueue
from lightning_guard.hosts.trainer.private import (
    after_logging,
    is_accumulating,
    is_logging_step,
    logger_step,
)


class TrainerScalars(ScalarQueue):
    """Sends after the first step, on logging steps, and when an epoch or a Trainer's call ends."""

    def __init__(self, trainer: Callable[[], Trainer], outputs: Outputs) -> None:
        super().__init__(lambda: trainer().loggers, lambda: logger_step(trainer()), outputs)
        self._trainer, self._users, self._hooks = trainer, 0, ExitStack()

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

    def _end_batch(self) -> None:
        trainer = self._trainer()
        self.end_batch(
            is_logging_step=is_logging_step(trainer), is_accumulating=is_accumulating(trainer)
        )
