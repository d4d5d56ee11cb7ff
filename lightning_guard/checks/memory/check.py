"""The memory check's causes and options."""

from collections.abc import Iterator, Sequence
from typing import get_args

from lightning_guard.checks.memory.monitor import MemoryHistory, MemoryMonitor
from lightning_guard.checks.memory.verdict import MemoryCause
from lightning_guard.engine.check import Check, Reaction
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.options import one_of, some_of
from lightning_guard.engine.runner import Runner


class MemoryOptions(Check):
    """Tracks the memory of the main process, its DataLoader workers and the device.

    It reports steady growth by the fourth epoch, or within 800 steps of a long one, with the
    object that holds the memory and the time left. Most steps cost two reads of a clock.

    Args:
        on_finding: `"warn"`, `"stop"` (save a checkpoint, then end the run cleanly) or `"raise"`.
        ignore: Causes not to report, such as `["fragmentation"]`.
    """

    check = "memory"
    causes = get_args(MemoryCause)

    def __init__(
        self, *, on_finding: Reaction = "warn", ignore: Sequence[MemoryCause] = ()
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Reaction),
            ignore=some_of("ignore", ignore, MemoryCause),
        )

    def _reset(self) -> None:
        super()._reset()
        self._history = MemoryHistory()

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        yield MemoryMonitor(runner, self._history)
