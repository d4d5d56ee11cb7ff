"""What to do about a fault, given `on_finding`, the GradScaler and the batches before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Protocol

from lightning_guard.checks.anomaly.fault import Fault, Outcome, Symptom

Action = Literal["raise", "stop", "skip", "rollback", "warn"]
Decision = tuple[Fault, Action] | None
"""The fault with its severity, and the action. `None` lets the step be."""

COLLAPSED_SCALE = 2.0**-14
"""Below this scale a gradient of 1 is no longer a normal float16."""
SKIPPING = ("skip", "rollback")
ENDINGS = ("raise", "stop")


class Respond(Protocol):
    def __call__(self, fault: Fault, action: Action, *, shared: bool = True) -> None: ...


@dataclass(frozen=True)
class Policy:
    """`on_spike` is `None` if spikes are ignored, and `on_divergence` likewise."""

    on_finding: Action
    on_spike: Action | None
    on_divergence: Action | None
    patience: int
    ignores: Callable[[str], bool]

    @property
    def last_resort(self) -> Action:
        """The action for damage that a skip cannot undo."""
        return "raise" if self.on_finding == "skip" else self.on_finding

    @property
    def may_skip(self) -> bool:
        return self.on_finding in SKIPPING or self.on_spike in SKIPPING

    @property
    def may_roll_back(self) -> bool:
        return "rollback" in (self.on_finding, self.on_spike, self.on_divergence)

    @property
    def drops_spikes(self) -> bool:
        return self.on_spike not in (None, "warn")

    @cached_property
    def drops_batches(self) -> bool:
        return bool({self.on_finding, self.on_spike, self.on_divergence} & {*SKIPPING, "stop"})

    def decide(
        self, fault: Fault, symptom: Symptom, streak: int, scale: float | None, reversible: bool
    ) -> Decision:
        """Decide on a NaN or an Inf.

        Args:
            streak: How many batches in a row were bad, counting this one.
            scale: The GradScaler's, if there is one.
            reversible: A skip could undo what this batch has done so far.
        """
        if fault.stage in ("optimizer", "state"):
            if self.on_finding == "skip":
                fault = fault.ending("error", Outcome("in_state"))
            return fault, self.last_resort
        if scale is not None and not symptom.results:
            more_scaling_helps = not symptom.loss and fault.cause == "overflow"
            if scale < COLLAPSED_SCALE or (streak > self.patience and not more_scaling_helps):
                return fault.ending("error", Outcome("scale_fell", streak, scale)), self.last_resort
            if more_scaling_helps:
                return None
            if self.on_finding not in SKIPPING:
                return fault.ending("warning", Outcome("scaler_skips", streak, scale)), "warn"
        return self.apply(self.on_finding, fault, streak, reversible)

    def decide_on_divergence(self, fault: Fault) -> Decision:
        """Decide while the loss is finite."""
        if self.on_divergence == "skip":
            return fault.ending("warning", Outcome("in_state")), "warn"
        return self.on_divergence and self._plainly(self.on_divergence, fault)

    def apply(self, action: Action, fault: Fault, streak: int, reversible: bool) -> Decision:
        if action not in SKIPPING:
            return self._plainly(action, fault)
        instead: Action = "raise" if action == "skip" else action
        if streak > self.patience:
            # No earlier state could use batches that are bad in themselves.
            outcome = Outcome("impatient", streak)
            return fault.ending("error", outcome), "raise" if fault.is_from_data else instead
        if not reversible:
            return fault.ending("error", Outcome("irreversible")), instead
        return fault.ending("warning", Outcome("skipped")), "skip"

    @staticmethod
    def _plainly(action: Action, fault: Fault) -> tuple[Fault, Action]:
        return fault if action == "warn" else replace(fault, severity="error"), action


def is_routine_overflow(symptom: Symptom, scale: float | None) -> bool:
    """Say whether a GradScaler is just searching for its scale."""
    return scale is not None and scale >= 1 and not (symptom.loss or symptom.results)
