"""Read the stacks of threads, and the variables of a running function."""

import gc
import os
import sys
import threading
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any

_LOCKS: dict[int, Any] = {}
"""By process, since a forked child may inherit a lock that is held."""


def current_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame.

    On Python 3.11, a garbage collection inside this call can hand the GIL to a thread that makes
    the same call, and both then wait for ever.
    """
    with _LOCKS.setdefault(os.getpid(), threading.RLock()):
        was_on = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_on:
                gc.enable()


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Copy a frame's variables without prolonging their lives."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 the frame keeps this snapshot, and with it values that it later drops.
    # Three references (frame, variable, argument) mean that nobody else has asked for it.
    is_snapshot = sys.version_info < (3, 13) and frame.f_code.co_flags & CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(variables) == 3:
        variables.clear()
    return copy
