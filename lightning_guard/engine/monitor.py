"""The base of everything that measures a run for a check."""

import math
from contextlib import ExitStack

from lightning_guard.engine.events import Listener
from lightning_guard.engine.runner import Runner


class Monitor(Listener):
    """Follows one call of a host, and hands what it sees to `runner.observe`.

    A monitor that only samples calls `pause` between its samples, and then costs a step nothing.

    Attributes:
        counts: Says how many batches and updates this call has made.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.host, self.ranks = runner, runner.host, runner.ranks
        self.counts = runner.dispatcher

    def pause(self, batches: float, seconds: float = math.inf, stand_in: object = None) -> None:
        """Skip the `BATCH_EVENTS` of the next batches. Any other event ends the pause."""
        self.runner.dispatcher.pause(self, batches, seconds, stand_in)


class BatchMonitor(Monitor):
    """A monitor whose hooks last for one training batch.

    Attributes:
        during_batch: A subclass closes it when the batch ends.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.during_batch = ExitStack()

    def evaluation_started(self) -> None:
        self.during_batch.close()  # a loop may evaluate before its batch has ended

    def close(self) -> None:
        self.during_batch.close()
