"""Keep signal handlers from running while the model is not in its real state."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from inspect import currentframe
from time import monotonic
from types import FrameType
from typing import Any

GRACE_SECONDS = 1.0
"""How long a rerun may go on after a signal. Most finish in that time, and then nothing is lost."""

_NUMBERS = tuple(map(int, signal.valid_signals()))
_ROUTINE = {getattr(signal, name, None) for name in ("SIGCHLD", "SIGWINCH", "SIGPROF")}


class HandlerRaised(BaseException):
    """Carries a handler's exception past our own `except Exception` clauses."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Hold(threading.local):
    """Python runs handlers on the main thread, so on any other this stays empty."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.pending: dict[int, float] = {}
        self.is_held = self.is_blocked = self.is_interruptible = False
        self.deliveries = 0


_hold = _Hold()


@contextmanager
def held() -> Iterator[None]:
    """Let handlers run only at `deliver` and on exit."""
    with ExitStack() as stack:
        if not _hold.is_held and threading.current_thread() is threading.main_thread():
            _hold.is_held = True
            stack.callback(_release)
            _take_handlers()
        yield


@contextmanager
def blocked() -> Iterator[None]:
    """Mark the time, inside `held`, in which `deliver` must do nothing."""
    before, _hold.is_blocked = _hold.is_blocked, True
    try:
        yield
    finally:
        _hold.is_blocked = before
        deliver()


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C raise at once. It touches no state, and the user's code may be stuck."""
    _hold.is_interruptible = True
    try:
        yield
    finally:
        _hold.is_interruptible = False


def deliver() -> None:
    """Run the handlers of the signals that have arrived, unless they are `blocked`."""
    while _hold.pending and not _hold.is_blocked:
        number = next(iter(_hold.pending))
        del _hold.pending[number]
        _hold.deliveries += 1
        try:
            _hold.handlers[number](number, currentframe())
        except Exception as error:
            raise HandlerRaised(error) from None


def deliveries() -> int:
    """Return a count that grows whenever a handler has run."""
    return _hold.deliveries


def is_overdue() -> bool:
    """Say whether a signal has waited for its handler for over `GRACE_SECONDS`."""
    if not _hold.pending:
        return False
    arrivals = [time for number, time in _hold.pending.copy().items() if number not in _ROUTINE]
    return bool(arrivals) and monotonic() - min(arrivals) > GRACE_SECONDS


def _take_handlers() -> None:
    handlers = {number: signal.getsignal(number) for number in _NUMBERS}
    _hold.handlers = {number: each for number, each in handlers.items() if callable(each)}
    for number in _hold.handlers:
        signal.signal(number, _note)


def _note(number: int, frame: FrameType | None) -> None:
    if _hold.is_interruptible and _hold.handlers[number] is signal.default_int_handler:
        _hold.is_interruptible = False
        raise KeyboardInterrupt
    _hold.pending.setdefault(number, monotonic())


def _release() -> None:
    _hold.is_held = False
    for number, handler in _hold.handlers.items():
        if signal.getsignal(number) is _note:  # a handler may have installed another
            signal.signal(number, handler)
    try:
        deliver()
    finally:
        _hold.handlers, _hold.pending = {}, {}
