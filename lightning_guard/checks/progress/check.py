"""The progress check's causes, options and monitors."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal, get_args

from lightning_guard.checks.progress.stacks import WorkerStacks
from lightning_guard.checks.progress.watchdog import Watchdog
from lightning_guard.engine.check import Check
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.options import at_least, some_of
from lightning_guard.engine.runner import Runner
from lightning_guard.observe.worker_start import WorkerStarts

ProgressCause = Literal["stalled", "slow_loader", "resolved"]


class ProgressOptions(Check):
    """Says where a run is stuck while it hangs, and notes a loader that it mostly waits for.

    A thread does the watching, so a step costs nothing more. The check never ends a run.

    Args:
        stall_seconds: For how long nothing may advance. A part of the run that has been slow
            before may take four times as long as it did then, and one that runs for the first time
            three times `stall_seconds`.
        ignore: Causes not to report.
    """

    check = "progress"
    causes = get_args(ProgressCause)

    def __init__(
        self, *, stall_seconds: float = 300.0, ignore: Sequence[ProgressCause] = ()
    ) -> None:
        super().__init__(on_finding="warn", ignore=some_of("ignore", ignore, ProgressCause))
        self.stall_seconds = at_least("stall_seconds", stall_seconds, 0.1)

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        stacks = runner.cleanup.enter_context(closing(WorkerStacks()))
        yield WorkerStarts(runner, stacks.preparation)
        yield Watchdog(runner, self.stall_seconds, stacks)
