"""The way from a failed test to the finding: diagnose, decide, act and report."""

from dataclasses import replace

from lightning_guard.checks.anomaly.detect.batch_state import BatchState, TrainingState
from lightning_guard.checks.anomaly.diagnoser import Diagnoser, RerunAllowance
from lightning_guard.checks.anomaly.explain.between_steps import dated_back
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.policy import ENDINGS, SKIPPING
from lightning_guard.checks.anomaly.recovery import Recovery
from lightning_guard.engine.runner import Runner
from lightning_guard.remedies.skip import clear_gradients, undo_batch

_REMOVED = (
    "No update has applied this value: your code has removed it, or has left the update out. "
    "Repeats are counted and not printed."
)


class Response:
    """Everything that follows a failed test of a training batch, or of the weights."""

    def __init__(self, runner: Runner, state: TrainingState, explainer: Explainer) -> None:
        self._state, self._policy, self._reporter = state, state.policy, state.reporter
        self.diagnoser, self.recovery = Diagnoser(state, explainer), Recovery(runner, state)
        self._ranks, self._removals = runner.ranks, RerunAllowance(500)

    def handle(self, batch: BatchState, *, is_final: bool = True) -> None:
        """Deal with a batch's NaN, rising loss or spike. All ranks must call this.

        Args:
            is_final: No code of the user's runs before the update. Otherwise that code may still
                remove a NaN, so the run ends only if the value reaches an update.
        """
        symptom, now = batch.symptom, self._state.host.total_batch_idx
        can_wait = symptom and not (symptom.results or batch.scale or batch.diagnosed)
        may_be_removed = symptom.is_removed or not is_final
        waits = can_wait and may_be_removed and self._policy.on_finding in ENDINGS
        if waits and not self._removals.take(now):
            return self._wait_for_update(batch, None)

        with batch.recorded.snapshot.keeping_changes():
            fault = batch.diagnosed or self.diagnoser.diagnose(batch)
        fault = fault and self._decide(batch, fault)
        if waits and fault and fault.stage not in ("optimizer", "state"):
            return self._wait_for_update(batch, fault)
        return self.respond(self._act(batch, fault))

    def respond(self, fault: Fault | None, *, shared: bool = True) -> None:
        """Go back to a good state if the fault's action needs that, and report."""
        if fault is None:
            return
        if not self._policy.ignores(fault.cause):
            fault = dated_back(fault, self._state.scanner.sound_at, self._state.host)
            fault = self.recovery.recover(fault)
        self._reporter.report(fault, shared=shared)

    def explain_stand_in(self, batch: BatchState) -> None:
        if fault := self.diagnoser.behind_stand_in(batch):
            is_curable = fault.cause == "divergence" and self._state.host.world_size == 1
            if is_curable and "rollback" in self._policy.actions:
                fault.action = "rollback"
            self.respond(fault, shared=False)

    def read_weights(self, spike: Fault | None = None) -> None:
        """Act on what the last scan of the weights has found. All ranks must call this."""
        self._handle_damage(self._state.weights.read(spike))

    def scan_weights(self) -> bool:
        """Scan all weights, and return whether a checkpoint would hold damage. A collective."""
        self.read_weights()
        self._handle_damage(self._state.weights.scan())
        return self._state.weights.end_scan()

    def report_unapplied(self) -> None:
        """Warn of a NaN that no update has applied so far."""
        if (unapplied := self._state.unapplied) and not unapplied.is_reported:
            unapplied.is_reported = True
            if unapplied.diagnosed:
                self.respond(unapplied.diagnosed.as_warning("No harm", _REMOVED))
            else:
                self._reporter.counts.count_unlocated("removed")

    def _decide(self, batch: BatchState, fault: Fault) -> Fault | None:
        policy, streak = self._policy, self._state.streak + 1
        if fault.cause == "spike":
            action = policy.spike_action
            return action and policy.apply(action, fault, streak, self._is_reversible(batch))
        if not batch.symptom:
            return policy.on_divergence(fault)
        if policy.ignores(fault.cause):
            self._reporter.report(fault)  # which only notes that it has occurred
            return None
        is_reversible = self._is_reversible(batch)
        return policy.on_non_finite(fault, batch.symptom, streak, batch.scale, is_reversible)

    def _is_reversible(self, batch: BatchState) -> bool:
        # Between two evaluations of its closure, LBFGS has moved the weights.
        return not self._ranks.any(not batch.recorded.is_reversible or batch.evaluations > 1)

    def _wait_for_update(self, batch: BatchState, fault: Fault | None) -> None:
        """Keep a NaN until an update applies it. Without a fault, it is diagnosed only then."""
        self._state.unapplied = replace(batch, diagnosed=fault)
        if batch.symptom.is_removed:
            self.report_unapplied()
            self._state.unapplied = None
        batch.clear()

    def _act(self, batch: BatchState, fault: Fault | None) -> Fault | None:
        """Let the batch through, or undo it. Return the fault as it stands then."""
        symptom, host = batch.symptom, self._state.host
        batch.clear()
        if fault is None or fault.action == "warn":
            is_applied = bool(symptom.gradients) and batch.scale is None
            self._state.weights.accept(weights=is_applied, buffers=symptom.results if fault else [])
            return fault
        try:
            if fault.action in SKIPPING:
                undo_batch(batch.recorded)
            else:
                batch.recorded.restore_buffers()
            if fault.action == "skip":
                self._reporter.counts.count_skip(batch.position["global_step"] or 0)
            # After an exception too, or they would spoil the next run of a notebook's cell.
            clear_gradients(host.optimizers)
            host.module.zero_grad()
            batch.is_dropped |= fault.action != "raise"
            if fault.action != "raise" and batch.restore_metrics is not None:
                batch.restore_metrics()
        except RuntimeError as error:  # a sticky device error must not bury the finding
            return fault.as_error("No skip", f"Undoing the batch failed: {error}")
        return fault

    def _handle_damage(self, fault: Fault | None) -> None:
        if fault is not None:
            fault = self.diagnoser.reported_divergence(fault.position) or fault
            self._state.weights.note_reported(is_tolerated=self._policy.on_finding == "warn")
            self.respond(self._policy.on_damage(fault))
