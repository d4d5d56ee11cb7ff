"""What to do about a fault, given `on_finding`, the GradScaler and the batches before it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

from lightning_guard.checks.anomaly.messages import Symptom
from lightning_guard.findings.finding import Finding

Action = Literal["raise", "stop", "skip", "warn"]

COLLAPSED_SCALE = 2.0**-14
"""Below this scale a gradient of 1 is no longer a normal float16."""


class Respond(Protocol):
    def __call__(self, finding: Finding, action: Action, *, shared: bool = True) -> None: ...


@dataclass(frozen=True)
class Policy:
    on_finding: Action
    on_spike: Action
    patience: int
    ignore: tuple[str, ...]

    @property
    def last_resort(self) -> Action:
        """The action for damage that a skip cannot undo."""
        return "raise" if self.on_finding == "skip" else self.on_finding

    @property
    def may_skip(self) -> bool:
        return "skip" in (self.on_finding, self.on_spike)

    @cached_property
    def drops_batches(self) -> bool:
        return bool({self.on_finding, self.on_spike} & {"skip", "stop"})

    def decide(
        self, finding: Finding, symptom: Symptom, streak: int, scale: float | None, reversible: bool
    ) -> tuple[Finding, Action] | None:
        """Return the finding with its severity and the action, or `None` to let the step be.

        Args:
            streak: How many batches in a row were bad, counting this one.
            scale: The GradScaler's, if there is one.
            reversible: A skip could undo what this batch has done so far.
        """
        if finding.cause in self.ignore:
            return None
        if finding.stage in ("optimizer", "state"):
            if self.on_finding == "skip":
                finding = escalated(finding, "A skip cannot repair the model's state.")
            return finding, self.last_resort
        if scale is not None and not symptom.results:
            more_scaling_helps = not symptom.loss and finding.cause == "overflow"
            if scale < COLLAPSED_SCALE or (streak > self.patience and not more_scaling_helps):
                fact = (
                    f"The loss scale has fallen to {scale:.3g}; {streak} batches in a row failed."
                )
                return _with_fact(finding, "Scaler", fact), self.last_resort
            if more_scaling_helps:
                return None
            if self.on_finding != "skip":
                fact = f"The GradScaler skips non-finite gradients; its scale is {scale:.3g}."
                return replace(_with_fact(finding, "Scaler", fact), severity="warning"), "warn"
        return self.apply(self.on_finding, finding, streak, reversible)

    def apply(
        self, action: Action, finding: Finding, streak: int, reversible: bool
    ) -> tuple[Finding, Action]:
        if action != "skip":
            return finding if action == "warn" else replace(finding, severity="error"), action
        if streak > self.patience:
            reason = f"{streak} batches in a row were bad, more than `patience`."
            return escalated(finding, reason), "raise"
        if not reversible:
            return escalated(finding, "This batch had changed the model beyond undoing."), "raise"
        fact = "The batch was skipped; repeats are counted and not printed."
        return replace(_with_fact(finding, "Skipped", fact), severity="warning"), "skip"


def is_routine_overflow(symptom: Symptom, scale: float | None) -> bool:
    """Say whether a GradScaler is just searching for its scale."""
    return scale is not None and scale >= 1 and not (symptom.loss or symptom.results)


def escalated(finding: Finding, reason: str) -> Finding:
    return replace(_with_fact(finding, "No skip", reason), severity="error")


def _with_fact(finding: Finding, label: str, fact: str) -> Finding:
    facts = finding.evidence.get("facts", {}) | {label: fact}
    return replace(finding, evidence=finding.evidence | {"facts": facts})
