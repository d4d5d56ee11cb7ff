"""Why a step may not run again, and how a running rerun is ended."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class CannotRerun(BaseException):
    """The step cannot run again without a trace; the text says why, as a clause.

    It is no `Exception`, so that a broad `except` in the user's step does not swallow it.
    """


class OverBudget(CannotRerun):
    """Going on would take too much memory or time."""


class OutOfMemory(OverBudget):
    pass


class OutOfTime(OverBudget):
    pass


class _CurrentRerun(threading.local):
    """This thread's rerun.

    Attributes:
        is_running: The user's code is running again. That excludes imports and finalizers.
        refusal: What has ended it. A bare `except`, or TorchScript, may lose the exception.
        scratch: The folder that its files go to, if its effects are dropped and not refused.
    """

    is_running = False
    refusal: CannotRerun | None = None
    scratch: str | None = None


current = _CurrentRerun()


def refuse(reason: str | CannotRerun) -> NoReturn:
    """End the running rerun."""
    current.refusal = current.refusal or (
        CannotRerun(reason) if isinstance(reason, str) else reason
    )
    raise current.refusal


def handled_error(refusal: CannotRerun, outer: BaseException | None) -> BaseException | None:
    """Return the rerun's own exception, if the refusal came from a handler that logs it.

    Args:
        outer: The exception that was being handled when the rerun began.
    """
    return None if refusal.__context__ is outer else refusal.__context__


@contextmanager
def running() -> Iterator[None]:
    """Mark the user's code as being rerun."""
    thread, before = threading.get_ident(), []

    def pause_for_finalizers(phase: str, info: dict[str, int]) -> None:
        """Finalizers belong to any garbage and run only once, so they must not be refused."""
        if threading.get_ident() == thread and phase == "start":
            before.append(current.is_running)
            current.is_running = False
        elif threading.get_ident() == thread and before:
            current.is_running = before.pop()

    gc.callbacks.append(pause_for_finalizers)
    current.is_running = True
    try:
        yield
    finally:
        current.is_running = False
        gc.callbacks.remove(pause_for_finalizers)
