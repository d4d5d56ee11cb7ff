"""The monitors of one watched loop."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from lightning_guard.engine.check import Check
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import Monitor, Reporter
from lightning_guard.findings.finding import Finding


class Monitors:
    """Sends each event to those that handle it, in the order of the checks.

    Args:
        cleanup: Takes them down.
    """

    def __init__(self, checks: Sequence[Check], host: Host, cleanup: ExitStack) -> None:
        self._reporters = [Reporter(check, host) for check in checks]
        self._monitors: list[Monitor] = []
        self._handlers = cache(self._find_handlers)
        for reporter in self._reporters:
            cleanup.push(partial(_close, reporter))
            reporter.safely(self._start, reporter)

    def send(self, event: str, *args: Any) -> None:
        for handler in self._handlers(event):
            handler(*args)

    def say_not_checked(self, summary: str, hint: str, check: str | None = None) -> None:
        """Leave a note in the name of one check, or of each."""
        for reporter in self._reporters:
            if check in (None, name := reporter.check.check):
                words: dict[str, Any] = {"summary": summary, "hint": hint}
                words |= reporter.host.position()
                reporter.report(Finding(check=name, severity="note", cause="not_checked", **words))

    def _start(self, reporter: Reporter) -> None:
        self._monitors.append(reporter.start())

    def _find_handlers(self, event: str) -> list[Callable[..., None]]:
        return [getattr(monitor, event) for monitor in self._monitors if monitor.handles(event)]


def _close(reporter: Reporter, kind: object, error: BaseException | None, trace: object) -> None:
    reporter.close(error)
