"""What is still done about a NaN once the rest of the check has failed."""

import math

from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.checks.anomaly.policy import ENDINGS, Policy
from lightning_guard.engine.readback import Readings
from lightning_guard.engine.runner import Runner
from lightning_guard.remedies.skip import clear_gradients

_HAS_FAILED = "the diagnosis has failed, as an earlier warning says"


class Fallback:
    """Acts on the numbers that all ranks have read, so it needs no message between them."""

    def __init__(self, runner: Runner, policy: Policy) -> None:
        self._runner, self._host, self._policy = runner, runner.host, policy
        self._streak, self._has_reported = 0, False

    def drops(self, readings: list[Readings]) -> bool:
        """Raise, stop, skip or warn, and return whether the update must be left out."""
        host = self._host
        bad = next((each for each in readings if not each.is_step_finite), None)
        if bad is None or "scale" in readings[-1].sections:  # a GradScaler skips by itself
            self._streak = 0
            return False
        self._streak += 1
        has_loss = not all(map(math.isfinite, bad.sections.get("losses", ())))
        symptom = Symptom(loss=has_loss, gradients=["a parameter"])
        fault = Fault.not_rerun(host.training_position(), symptom, _HAS_FAILED)
        # Without a copy, a buffer that the step has spoilt cannot be put back.
        is_reversible = not list(host.module.buffers())
        fault = self._policy.apply(self._policy.on_finding, fault, self._streak, is_reversible)
        action = "raise" if fault.action == "rollback" else fault.action
        if self._policy.ignores(fault.cause):
            return False
        if action != "warn":
            clear_gradients(host.optimizers)
        if action in ENDINGS or not self._has_reported:
            self._has_reported = True
            self._runner.react(self._runner.report(fault), action)
        return action != "warn"
