"""What we raise and warn."""

import re
from typing import Any

from lightning_guard.findings.finding import Finding
from lightning_guard.findings.report import render_briefly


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


def is_a_workers_death(error: BaseException) -> bool:
    """Recognise an error that is not ours, although torch's signal handler raises it anywhere."""
    return bool(re.search(r"DataLoader worker .* (killed|exited unexpectedly)", str(error)))
