"""The update check's options."""

from collections.abc import Sequence

from lightning_guard.checks.update.monitor import UpdateMonitor
from lightning_guard.checks.update.verdict import UpdateCause
from lightning_guard.engine.check import Check, Reaction
from lightning_guard.engine.monitor import Monitor, Reporter
from lightning_guard.engine.options import at_least, one_of, some_of


class LearningCheck(Check):
    """Tests that each update is the one that was meant, and so finds runs that do not learn.

    It looks at one update in 32 of each optimizer, and at more early on or while something is in
    doubt, without a sync with the device. A run that passes gets no finding.

    Args:
        on_finding: What a failure does besides being reported: "warn", "stop" training after this
            batch, or "raise" a `GuardError`.
        ignore: Causes not to report, such as "wrong_mode" for Monte Carlo dropout.
        patience: For how many updates a parameter may go without a gradient, or stay where it
            is, before that is looked into.
    """

    check = "update"

    def __init__(
        self,
        *,
        on_finding: Reaction = "warn",
        ignore: Sequence[UpdateCause] = (),
        patience: int = 40,
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Reaction),
            ignore=some_of("ignore", ignore, UpdateCause),
        )
        self.patience = at_least("patience", patience, 8, whole=True)

    def _monitor(self, reporter: Reporter) -> Monitor:
        return UpdateMonitor(reporter, self.patience)
