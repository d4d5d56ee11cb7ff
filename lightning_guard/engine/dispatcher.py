"""Send the events of one call of a host, such as a `fit`, to the checks that want them now."""

import math
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.events import BATCH_EVENTS, EVENTS, Listener
from lightning_guard.engine.run import Run

Handler = Callable[..., None]


class _Pause(NamedTuple):
    """When a listener was paused, by the dispatcher's counts, and when it is to go on."""

    batches: int
    updates: int
    until_batch: float
    until_time: float


class Dispatcher:
    """Sends events to the listeners of all checks. A paused one costs a step nothing.

    Attributes:
        handlers: By event, what to call. A host loops over these itself on every step.
        batches: How many training batches have started.
        updates: How many of them have made an update. A batch that makes several counts once.
        batch_idx: The latest batch's place in its epoch.
        is_in_batch: A host sets this if it may send another event before a batch has ended.
        on_change: Is called when an event has gained its first handler or lost its last.
    """

    def __init__(self, run: Run) -> None:
        self.handlers: dict[str, tuple[Handler, ...]] = dict.fromkeys(EVENTS, ())
        self.batches = self.updates = self.batch_idx = 0
        self.is_in_batch = False
        self.on_change: Callable[[], None] = do_nothing
        self._run, self._updated_batch = run, -1
        self._listeners: dict[Listener, dict[str, Handler]] = {}
        self._active: dict[str, dict[Listener, Handler | None]] = {event: {} for event in EVENTS}
        self._paused: dict[Listener, _Pause] = {}
        self._next_batch, self._next_time = math.inf, 0.0

    @property
    def drops_updates(self) -> bool:
        return any(listener.drops_updates for listener in self._listeners)

    def add(self, listener: Listener, handlers: dict[str, Handler]) -> None:
        self._listeners[listener] = handlers
        self._connect(listener, handlers)

    def remove(self, listener: Listener) -> None:
        self._paused.pop(listener, None)
        self._connect(listener, dict.fromkeys(events := self._listeners.pop(listener)))
        for event in events:
            del self._active[event][listener]

    def send(self, event: str, *args: Any) -> None:
        """Send an event. Any that is not part of a batch ends all pauses."""
        if self._paused and event not in BATCH_EVENTS:
            for listener in list(self._paused):
                self.resume(listener)
        for handler in self.handlers[event]:
            handler(*args)

    def send_to(self, listener: Listener, event: str, *args: Any) -> None:
        self.resume(listener)
        if handler := self._listeners.get(listener, {}).get(event):
            handler(*args)

    def start_batch(self, batch: Any, batch_idx: int) -> None:
        if self.batches >= self._next_batch or monotonic() >= self._next_time:
            self._resume_due()
        self.batches += 1
        self.batch_idx = batch_idx
        for handler in self.handlers["batch_started"]:
            handler(batch, batch_idx)

    def start_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if self._updated_batch != self.batches:
            self._updated_batch, self.updates = self.batches, self.updates + 1
        for handler in self.handlers["before_update"]:
            handler(optimizer, is_final)

    def pause(
        self, listener: Listener, batches: float, seconds: float = math.inf, stand_in: object = None
    ) -> None:
        """Leave a listener out of the next batches. Call this when one has ended.

        Args:
            stand_in: Gets those events in its place, as far as it has methods for them.
        """
        if batches >= 1 and listener in self._listeners:
            pause = _Pause(
                self.batches, self.updates, self.batches + batches, monotonic() + seconds
            )
            self._paused[listener] = pause
            self._next_batch = min(self._next_batch, pause.until_batch)
            self._next_time = min(self._next_time, pause.until_time)
            events = BATCH_EVENTS.intersection(self._listeners[listener])
            self._connect(listener, {event: getattr(stand_in, event, None) for event in events})

    def resume(self, listener: Listener) -> None:
        if (pause := self._paused.pop(listener, None)) is not None:
            handlers = self._listeners[listener]
            self._connect(listener, {e: handlers[e] for e in BATCH_EVENTS.intersection(handlers)})
            if resumed := handlers.get("resumed"):
                batches = self.batches - self.is_in_batch - pause.batches
                resumed(max(batches, 0), self.updates - pause.updates)

    def _resume_due(self) -> None:
        now = monotonic()
        self._run.pulse()
        for listener, pause in list(self._paused.items()):
            if self.batches >= pause.until_batch or now >= pause.until_time:
                self.resume(listener)
        pauses = self._paused.values()
        self._next_batch = min([pause.until_batch for pause in pauses], default=math.inf)
        self._next_time = min([self._run.next_pulse, *(pause.until_time for pause in pauses)])

    def _connect(self, listener: Listener, handlers: Mapping[str, Handler | None]) -> None:
        """Set what some events call for a listener. The order of the listeners is kept."""
        has_changed = False
        for event, handler in handlers.items():
            (active := self._active[event])[listener] = handler
            connected = tuple(filter(None, active.values()))
            has_changed |= bool(connected) != bool(self.handlers[event])
            self.handlers[event] = connected
        if has_changed:
            self.on_change()
