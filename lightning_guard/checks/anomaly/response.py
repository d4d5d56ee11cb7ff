"""The way from a failed test to the finding: diagnose, decide, act and report."""

from dataclasses import dataclass, field, replace

from lightning_guard.checks.anomaly.detect.batch_state import BatchState, TrainingState, Unapplied
from lightning_guard.checks.anomaly.diagnoser import Diagnoser, RerunAllowance
from lightning_guard.checks.anomaly.explain.between_steps import dated_back
from lightning_guard.checks.anomaly.fault import NO_SYMPTOM, Fault
from lightning_guard.checks.anomaly.policy import ENDINGS, SKIPPING, Action, Decision, Policy
from lightning_guard.checks.anomaly.recovery import Recovery
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.remedies.skip import clear_gradients, undo_batch

_REMOVED = (
    "No update has applied this value: your code has removed it, or has left the update out. "
    "Repeats are counted and not printed."
)


@dataclass
class Response:
    """Everything that follows a failed test of a training batch, or of the weights."""

    state: TrainingState
    diagnoser: Diagnoser
    policy: Policy
    recovery: Recovery
    reporter: FaultReporter
    _removals: RerunAllowance = field(default_factory=lambda: RerunAllowance(500))

    def handle(self, batch: BatchState, *, is_final: bool = True) -> None:
        """Deal with a batch's NaN, rising loss or spike. All ranks must call this.

        Args:
            is_final: No code of the user's runs before the update. Otherwise that code may still
                remove a NaN, so the run ends only if the value reaches an update.
        """
        symptom, now = batch.symptom, self.state.host.total_batch_idx
        can_wait = symptom and not (symptom.results or batch.scale or batch.diagnosed)
        waits = (
            can_wait and self.policy.on_finding in ENDINGS and (symptom.is_removed or not is_final)
        )
        if waits and not self._removals.take(now):
            return self._wait_for_update(batch, None)

        with batch.recorded.snapshot.keeping_changes():
            fault = batch.diagnosed or self.diagnoser.diagnose(batch)
        decision = self._decide(batch, fault) if fault else None
        if waits and decision and decision[0].stage not in ("optimizer", "state"):
            return self._wait_for_update(batch, decision[0])
        if decision := self._act(batch, decision):
            self.respond(*decision)
        return None

    def respond(self, fault: Fault, action: Action = "warn", *, shared: bool = True) -> None:
        """Go back to a good state if the action needs that, and report."""
        state = self.state
        if not self.policy.ignores(fault.cause):
            fault = dated_back(fault, state.scanner.sound_at.get(fault.place or ""), state.host)
            fault = self.recovery.with_advice(fault)
            if action == "rollback":
                fault, action = self.recovery.roll_back(fault)
            if action == "raise":
                fault = self.recovery.with_checkpoint(fault)
        self.reporter.report(fault, action, shared=shared)

    def explain_stand_in(self, batch: BatchState) -> None:
        if fault := self.diagnoser.behind_stand_in(batch):
            is_curable = fault.cause == "divergence" and self.state.host.world_size == 1
            action: Action = "rollback" if is_curable and self.policy.may_roll_back else "warn"
            self.respond(fault, action, shared=False)

    def read_weights(self, spike: Fault | None = None) -> None:
        """Act on what the last scan of the weights has found. All ranks must call this."""
        self._handle_damage(self.state.weights.read(spike))

    def scan_weights(self) -> bool:
        """Scan all weights, and return whether a checkpoint would hold damage. A collective."""
        self.read_weights()
        self._handle_damage(self.state.weights.scan())
        return self.state.weights.end_scan()

    def report_unapplied(self) -> None:
        """Warn of a NaN that no update has applied so far."""
        if (unapplied := self.state.unapplied) and not unapplied.is_reported:
            unapplied.is_reported = True
            if unapplied.fault:
                self.respond(unapplied.fault.with_outcome("warning", "No harm", _REMOVED))
            else:
                self.reporter.counts.count_unlocated("removed")

    def _decide(self, batch: BatchState, fault: Fault) -> Decision:
        policy, streak = self.policy, self.state.streak + 1
        if fault.cause == "spike":
            action = policy.on_spike
            return action and policy.apply(action, fault, streak, self._is_reversible(batch))
        if not batch.symptom:
            return policy.decide_on_divergence(fault)
        if policy.ignores(fault.cause):
            self.reporter.report(fault)  # which only notes that it has occurred
            return None
        return policy.decide(fault, batch.symptom, streak, batch.scale, self._is_reversible(batch))

    def _is_reversible(self, batch: BatchState) -> bool:
        # Between two evaluations of its closure, LBFGS has moved the weights.
        is_reversible = batch.recorded.is_reversible and batch.evaluations <= 1
        return not self.state.weights.ranks.any(not is_reversible)

    def _wait_for_update(self, batch: BatchState, fault: Fault | None) -> None:
        self.state.unapplied = Unapplied(replace(batch), fault)
        if batch.symptom.is_removed:
            self.report_unapplied()
            self.state.unapplied = None
        batch.clear()

    def _act(self, batch: BatchState, decision: Decision) -> Decision:
        """Let the batch through, or undo it. Return the decision as it stands then."""
        symptom, host = batch.symptom, self.state.host
        batch.clear()
        if decision is None or decision[1] == "warn":
            is_applied = bool(symptom.gradients) and batch.scale is None
            self.state.weights.accept(
                weights=is_applied, buffers=symptom.results if decision else []
            )
            return decision
        fault, action = decision
        try:
            if action in SKIPPING:
                undo_batch(batch.recorded)
            else:
                batch.recorded.restore_buffers()
            if action == "skip":
                self.reporter.counts.count_skip(batch.position["global_step"] or 0)
            # After an exception too, or they would spoil the next run of a notebook's cell.
            clear_gradients(host.optimizers)
            host.module.zero_grad()
            batch.is_dropped |= action != "raise"
            if action != "raise" and batch.restore_metrics is not None:
                batch.restore_metrics()
        except RuntimeError as error:  # a sticky device error must not bury the finding
            return fault.with_outcome(
                "error", "No skip", f"Undoing the batch failed: {error}"
            ), "raise"
        return decision

    def _handle_damage(self, fault: Fault | None) -> None:
        if fault is not None:
            fault = self.diagnoser.reported_divergence(fault.position) or fault
            decision = self.policy.decide(fault, NO_SYMPTOM, 1, None, False)
            self.state.weights.note_reported(is_tolerated=decision is None or decision[1] == "warn")
            if decision is not None:
                self.respond(*decision)
