"""What to do about a fault, given `on_finding`, the GradScaler and the batches before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from lightning_guard.checks.anomaly.fault import Action, Fault, Symptom

COLLAPSED_SCALE = 2.0**-14
"""Below this scale a gradient of 1 is no longer a normal float16."""
SKIPPING = ("skip", "rollback")
ENDINGS = ("raise", "stop")
_IN_STATE = "No skip", "A skip cannot repair the model's state."


@dataclass(frozen=True)
class Policy:
    """The check's options. Each decision returns the fault with its action and its severity."""

    on_finding: Action
    on_spike: Action
    ignores: Callable[[str], bool]
    patience: int
    max_rollbacks: int
    lr_backoff: float
    max_bundles: int
    max_bundle_mb: float
    timeout_seconds: float

    @cached_property
    def spike_action(self) -> Action | None:
        return None if self.ignores("spike") else self.on_spike

    @cached_property
    def actions(self) -> set[Action]:
        """All that this run may take."""
        ignores_both = self.ignores("spike") and self.ignores("divergence")
        return {self.on_finding} if ignores_both else {self.on_finding, self.on_spike}

    @property
    def may_skip(self) -> bool:
        return self.on_finding in SKIPPING or self.spike_action in SKIPPING

    @property
    def drops_spikes(self) -> bool:
        return self.spike_action not in (None, "warn")

    @cached_property
    def drops_batches(self) -> bool:
        return bool(self.actions & {*SKIPPING, "stop"})

    def on_damage(self, fault: Fault) -> Fault:
        """Decide on a NaN or an Inf in the weights or the optimizer's state."""
        if self.on_finding == "skip":
            return fault.as_error(*_IN_STATE)
        return replace(fault, action=self.on_finding)

    def on_divergence(self, fault: Fault) -> Fault:
        """Decide on a divergence while the loss is finite."""
        if self.on_spike == "skip":
            return fault.as_warning(*_IN_STATE)
        return _with_action(fault, self.on_spike)

    def on_non_finite(
        self, fault: Fault, symptom: Symptom, streak: int, scale: float | None, reversible: bool
    ) -> Fault | None:
        """Decide on a step's NaN or Inf. `None` leaves it to the GradScaler.

        Args:
            streak: How many batches in a row were bad, counting this one.
            scale: The GradScaler's, if there is one.
            reversible: A skip could undo what this batch has done so far.
        """
        if fault.stage in ("optimizer", "state"):
            return self.on_damage(fault)
        if scale is not None and not symptom.results:
            more_scaling_helps = not symptom.loss and fault.cause == "overflow"
            if scale < COLLAPSED_SCALE or (streak > self.patience and not more_scaling_helps):
                why = f"The loss scale has fallen to {scale:.3g}; {streak} batches in a row failed."
                action = "raise" if self.on_finding == "skip" else self.on_finding
                return _lasting(fault, streak).as_error("Scaler", why, action)
            if more_scaling_helps:
                return None
            if self.on_finding not in SKIPPING:
                why = f"The GradScaler skips non-finite gradients; its scale is {scale:.3g}."
                return fault.as_warning("Scaler", why)
        return self.apply(self.on_finding, fault, streak, reversible)

    def apply(self, action: Action, fault: Fault, streak: int, reversible: bool) -> Fault:
        """Choose this action, unless it is a skip and that is not possible."""
        if action not in SKIPPING:
            return _with_action(fault, action)
        instead: Action = "raise" if action == "skip" else action
        if streak > self.patience:
            # No earlier state could use batches that are bad in themselves.
            instead = "raise" if fault.is_from_data else instead
            why = f"{streak} batches in a row were bad, more than `patience`."
            return _lasting(fault, streak).as_error("No skip", why, instead)
        if not reversible:
            why = "This batch had changed the model beyond undoing."
            return fault.as_error("No skip", why, instead)
        why = "The batch was skipped; repeats are counted and not printed."
        return fault.as_warning("Skipped", why, "skip")


def _with_action(fault: Fault, action: Action) -> Fault:
    return replace(fault, action=action, severity=fault.severity if action == "warn" else "error")


def _lasting(fault: Fault, streak: int) -> Fault:
    began = (fault.position["global_step"] or 0) - streak
    return replace(fault, began_at=began) if fault.began_at is None else fault
