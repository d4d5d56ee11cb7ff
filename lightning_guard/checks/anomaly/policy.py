"""What to do about a fault, given `on_finding`, the GradScaler and the batches before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lightning_guard.checks.anomaly.fault import Fault, Symptom

Action = Literal["raise", "stop", "skip", "rollback", "warn"]
Decision = tuple[Fault, Action] | None
"""The fault with its severity, and the action. `None` lets the step be."""

COLLAPSED_SCALE = 2.0**-14
"""Below this scale a gradient of 1 is no longer a normal float16."""
SKIPPING = ("skip", "rollback")
ENDINGS = ("raise", "stop")
_IN_STATE = "No skip", "A skip cannot repair the model's state."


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
                fault = fault.with_outcome("error", *_IN_STATE)
            return fault, self.last_resort
        if scale is not None and not symptom.results:
            more_scaling_helps = not symptom.loss and fault.cause == "overflow"
            if scale < COLLAPSED_SCALE or (streak > self.patience and not more_scaling_helps):
                why = f"The loss scale has fallen to {scale:.3g}; {streak} batches in a row failed."
                return _lasting(fault, streak).with_outcome(
                    "error", "Scaler", why
                ), self.last_resort
            if more_scaling_helps:
                return None
            if self.on_finding not in SKIPPING:
                why = f"The GradScaler skips non-finite gradients; its scale is {scale:.3g}."
                return fault.with_outcome("warning", "Scaler", why), "warn"
        return self.apply(self.on_finding, fault, streak, reversible)

    def decide_on_divergence(self, fault: Fault) -> Decision:
        """Decide while the loss is finite."""
        if self.on_divergence == "skip":
            return fault.with_outcome("warning", *_IN_STATE), "warn"
        return self.on_divergence and self._plainly(self.on_divergence, fault)

    def apply(self, action: Action, fault: Fault, streak: int, reversible: bool) -> Decision:
        if action not in SKIPPING:
            return self._plainly(action, fault)
        instead: Action = "raise" if action == "skip" else action
        if streak > self.patience:
            # No earlier state could use batches that are bad in themselves.
            why = f"{streak} batches in a row were bad, more than `patience`."
            fault = _lasting(fault, streak).with_outcome("error", "No skip", why)
            return fault, "raise" if fault.is_from_data else instead
        if not reversible:
            why = "This batch had changed the model beyond undoing."
            return fault.with_outcome("error", "No skip", why), instead
        why = "The batch was skipped; repeats are counted and not printed."
        return fault.with_outcome("warning", "Skipped", why), "skip"

    @staticmethod
    def _plainly(action: Action, fault: Fault) -> tuple[Fault, Action]:
        return fault if action == "warn" else replace(fault, severity="error"), action


def is_routine_overflow(symptom: Symptom, scale: float | None) -> bool:
    """Say whether a GradScaler is just searching for its scale."""
    return scale is not None and scale >= 1 and not (symptom.loss or symptom.results)


def _lasting(fault: Fault, streak: int) -> Fault:
    began = (fault.position["global_step"] or 0) - streak
    return replace(fault, began_at=began) if fault.began_at is None else fault
