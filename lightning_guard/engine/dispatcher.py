"""Send the events of one call of a host, such as a `fit`, to the checks that want them now."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.check import Check
from lightning_guard.engine.host import Host
from lightning_guard.engine.monitor import BATCH_EVENTS, EVENTS, Monitor, Reporter
from lightning_guard.findings.finding import Finding

Handlers = tuple[Callable[..., None], ...]


class _Pause(NamedTuple):
    """When a monitor was paused, by the dispatcher's counts, and when it is to go on."""

    batches: int
    updates: int
    until_batch: float
    until_time: float
    stand_in: object


class Dispatcher:
    """One for all checks. A paused check costs a step nothing, because no hook calls it.

    Attributes:
        handlers: By event, what to call. A host loops over these itself on every step.
        batches: How many training batches have started; the host counts the `updates`.
        batch_idx: The latest one's place in its epoch.
        is_in_batch: Set by a host that may send another event before a batch has ended.
        on_change: Is called when the handlers have changed.
    """

    def __init__(self, host: Host) -> None:
        self.handlers: dict[str, Handlers] = dict.fromkeys(EVENTS, ())
        self.batches = self.updates = self.batch_idx = 0
        self.is_in_batch = False
        self.on_change: Callable[[], None] = do_nothing
        self._host = host
        self._reporters: list[Reporter] = []
        self._monitors: dict[Monitor, dict[str, Callable[..., None]]] = {}
        self._paused: dict[Monitor, _Pause] = {}
        self._next_batch, self._next_time = math.inf, 0.0

    @property
    def drops_updates(self) -> bool:
        return any(monitor.drops_updates for monitor in self._monitors)

    def add(self, check: Check) -> Reporter:
        """Start a check. It gets events until its reporter is closed."""
        reporter = Reporter(check, self._host, self)
        self._reporters.append(reporter)
        reporter.safely(self._start, reporter)
        return reporter

    def send(self, event: str, *args: Any) -> None:
        """Send an event. Any that is not part of a batch ends all pauses."""
        if self._paused and event not in BATCH_EVENTS:
            for monitor in list(self._paused):
                self.resume(monitor)
        for handler in self.handlers[event]:
            handler(*args)

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        if self.batches >= self._next_batch or monotonic() >= self._next_time:
            self._resume_due()
        self.batches += 1
        self.batch_idx = batch_idx
        for handler in self.handlers["batch_started"]:
            handler(batch, batch_idx)

    def pause(
        self, monitor: Monitor, batches: float, seconds: float = math.inf, stand_in: object = None
    ) -> None:
        """Leave a monitor out of the next batches. Call this when one has ended.

        Args:
            stand_in: Gets those events in its place, as far as it has methods for them.
        """
        if batches >= 1 and monitor in self._monitors:
            until = self.batches + batches, monotonic() + seconds
            self._paused[monitor] = _Pause(self.batches, self.updates, *until, stand_in)
            self._update()

    def resume(self, monitor: Monitor) -> None:
        if (pause := self._paused.pop(monitor, None)) is not None:
            self._update()
            batches = self.batches - self.is_in_batch - pause.batches
            monitor.reporter.safely(monitor.resumed, max(batches, 0), self.updates - pause.updates)

    def end(self, reporter: Reporter, error: BaseException | None) -> None:
        """Send `run_ended` to one check, for a host that ends them one by one."""
        for monitor in [each for each in self._monitors if each.reporter is reporter]:
            self.resume(monitor)
            monitor.run_ended(error)

    def say_not_checked(self, summary: str, hint: str, check: str | None = None) -> None:
        """Leave a note in the name of one check, or of each."""
        for reporter in self._reporters:
            if check in (None, name := reporter.check.check):
                words: dict[str, Any] = {"summary": summary, "hint": hint}
                words |= reporter.host.position()
                reporter.report(Finding(check=name, severity="note", cause="not_checked", **words))

    def _start(self, reporter: Reporter) -> None:
        monitor = reporter.start()
        self._monitors[monitor] = {e: getattr(monitor, e) for e in EVENTS if monitor.handles(e)}
        reporter.cleanup.callback(self._remove, monitor)
        self._update()

    def _remove(self, monitor: Monitor) -> None:
        del self._monitors[monitor]
        self._paused.pop(monitor, None)
        self._update()

    def _resume_due(self) -> None:
        now, run = monotonic(), self._host.run
        run.pulse()
        for monitor, pause in list(self._paused.items()):
            if self.batches >= pause.until_batch or now >= pause.until_time:
                self.resume(monitor)
        self._set_next()

    def _update(self) -> None:
        handlers: dict[str, Handlers] = dict.fromkeys(EVENTS, ())
        for monitor, own in self._monitors.items():
            pause = self._paused.get(monitor)
            for event, handler in own.items():
                if pause is None or event not in BATCH_EVENTS:
                    handlers[event] += (handler,)
                elif substitute := getattr(pause.stand_in, event, None):
                    handlers[event] += (substitute,)
        self.handlers.update(handlers)
        self._set_next()
        self.on_change()

    def _set_next(self) -> None:
        pauses = self._paused.values()
        self._next_batch = min([pause.until_batch for pause in pauses], default=math.inf)
        self._next_time = min([self._host.run.next_pulse, *(pause.until_time for pause in pauses)])
