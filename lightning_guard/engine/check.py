"""The base of every check."""

from collections.abc import Iterable
from typing import ClassVar

from lightning_guard.engine.check_state import CheckState
from lightning_guard.engine.dispatcher import Dispatcher
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.rule import rules_in
from lightning_guard.engine.runner import Runner


class Check(CheckState):
    """A check is some options, the monitors that observe a run, and the rules that judge it.

    Attributes:
        rules: The package that holds its rules. Without one, its monitors diagnose by themselves.
    """

    causes: ClassVar[tuple[str, ...]]
    rules: ClassVar[str | None] = None

    def _start(self, host: Host, dispatcher: Dispatcher) -> Runner:
        """Begin to follow one call of a host. The caller must close the runner."""
        runner = Runner(self, host, dispatcher, rules_in(self.rules) if self.rules else ())
        runner.safely(lambda: runner.start(self._monitors(runner)))
        return runner

    def _monitors(self, runner: Runner) -> Iterable[Monitor]:
        raise NotImplementedError
