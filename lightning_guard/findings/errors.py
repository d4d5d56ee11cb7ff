"""What we raise and warn."""

import re
import warnings
from contextlib import redirect_stderr, suppress
from io import StringIO
from traceback import walk_tb
from typing import Any

from lightning_guard.findings import terminal
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import render_briefly, render_line


class GuardError(RuntimeError):
    """Ends a run because of a finding, which `.finding` holds."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(render_briefly(finding))
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.finding,)


class GuardWarning(UserWarning):
    """A finding that does not end the run, or a part of the guard that could not work."""


class DegradedWarning(GuardWarning):
    """The guard itself failed at something, and the run goes on without it."""


def warn_of(finding: Finding) -> None:
    """Hand a finding to the warning filters and handlers. The terminal has its report already.

    Where warnings are errors only an error raises, since the run may well be healthy.
    """
    survived = () if finding.severity == "error" else (GuardWarning,)
    with redirect_stderr(StringIO()), suppress(*survived):
        warnings.warn(render_line(finding), GuardWarning, stacklevel=2)


def warn(message: str, category: type[GuardWarning] = DegradedWarning) -> None:
    """Warn about something that must not end the run, even where warnings are errors."""
    try:
        warnings.warn(message, category, stacklevel=3)
    except category:
        terminal.say(message)
    except (OSError, ValueError):  # stderr is closed
        pass


def disown(error: Exception) -> Exception:
    """Mark an error that only passes through our code."""
    vars(error)["_is_disowned"] = True
    return error


def is_ours(error: BaseException) -> bool:
    """Say whether an error is a failure of ours, and so must not end the run."""
    is_wanted = isinstance(error, (GuardError, GuardWarning)) or "_is_disowned" in vars(error)
    return not (is_wanted or is_a_workers_death(error))


def who_raised(error: BaseException) -> str:
    """Return "lightning_guard" if the error's innermost frame is ours, or else "the step"."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return "lightning_guard" if modules[-1].startswith("lightning_guard.") else "the step"


def is_out_of_memory(error: BaseException) -> bool:
    text = f"{type(error).__name__}: {error}"
    return bool(
        re.search(
            r"(?i)MemoryError|out of memory|can(no|')t allocate memory|not enough memory|bad_alloc",
            text,
        )
    )


def is_a_device_assert(error: BaseException) -> bool:
    """After one of these, every call that touches the device raises it again."""
    return "device-side assert" in str(error)


def is_a_workers_death(error: BaseException) -> bool:
    """Recognise an error that is not ours, although torch's signal handler raises it anywhere."""
    return bool(re.search(r"DataLoader worker .* (killed|exited unexpectedly)", str(error)))
