"""Read the variables of a running function."""

import sys
from inspect import CO_OPTIMIZED
from types import FrameType
from typing import Any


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
