"""Diagnose a training batch that failed its test, and act on the finding."""

from collections import deque
from dataclasses import dataclass, field, replace

from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.batch_state import BatchState
from lightning_guard.checks.anomaly.detect.climb import Climb
from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.explain.between_steps import described
from lightning_guard.checks.anomaly.explain.blame import Scope
from lightning_guard.checks.anomaly.explain.divergence import (
    continued,
    divergence_fault,
    has_left_the_weights_alone,
)
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.update_damage import Suspect, explain_damage
from lightning_guard.checks.anomaly.fault import Fault, NotReproduced, Outcome, Symptom
from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.checks.anomaly.policy import ENDINGS, Action, Decision, Policy, Respond
from lightning_guard.engine.host import Host
from lightning_guard.engine.rerun.rerun import RerunOptions, weights_over_time
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.tensors.finite import has_nan
from lightning_guard.findings.finding import Position
from lightning_guard.remedies.skip import clear_gradients, undo_batch

_BATCHES_PER_SPIKE_LOCATED = 200
_BATCHES_PER_STAND_IN_EXAMINED = 500
_BATCHES_PER_REMOVAL_EXAMINED = 500
_MOST_DIAGNOSED_IN_A_ROW = 50
_FIRST_UPDATES = 10


@dataclass
class _Ration:
    """Allows a few reruns at once and then one in so many batches, to keep a wild run quick."""

    batches_each: int
    at_once: int = 3
    _used_until: float = 0

    def take(self, now: int) -> bool:
        until = max(self._used_until, now) + self.batches_each
        if until > now + self.at_once * self.batches_each:
            return False
        self._used_until = until
        return True

    def give_back(self) -> None:
        self._used_until -= self.batches_each


@dataclass
class Unapplied:
    """A NaN that would end the run, but that the user's code may still remove before an update.

    Attributes:
        batch: A copy of the batch's state, with its symptom.
        fault: Its diagnosis, unless that was put off because such values were removed before.
    """

    batch: BatchState
    fault: Fault | None
    is_reported: bool = False


@dataclass
class Response:
    """Everything that follows a failed test.

    Attributes:
        streak: How many batches before this one were bad in a row.
        calm: The latest ordinary step, to compare a spike with.
        unapplied: What waits to see whether it reaches an update.
    """

    host: Host
    explainer: Explainer
    weights: WeightScanner
    counts: FaultCounts
    policy: Policy
    respond: Respond
    streak: int = 0
    calm: EarlierStep | None = None
    unapplied: Unapplied | None = None
    climbs: dict[Optimizer, Climb] = field(default_factory=dict)
    _spikes: _Ration = field(default_factory=lambda: _Ration(_BATCHES_PER_SPIKE_LOCATED))
    _stand_ins: _Ration = field(default_factory=lambda: _Ration(_BATCHES_PER_STAND_IN_EXAMINED))
    _removals: _Ration = field(default_factory=lambda: _Ration(_BATCHES_PER_REMOVAL_EXAMINED))
    _handled: deque[int] = field(default_factory=lambda: deque(maxlen=_MOST_DIAGNOSED_IN_A_ROW))

    def conclude(self, batch: BatchState, *, may_be_removed: bool = False) -> None:
        """Deal with the batch's symptom, climb or spike. All ranks must call this.

        Args:
            may_be_removed: Code of the user's is still to run before any update.
        """
        record, symptom, decision = batch.recorded, batch.symptom, None
        can_wait = self.policy.on_finding in ENDINGS and not (symptom.results or batch.scale)
        if symptom and can_wait and not batch.diagnosed and (symptom.is_removed or may_be_removed):
            return self._wait_for_update(batch)
        with record.snapshot.keeping_changes():
            if batch.diagnosed:
                decision = self.policy.decide(batch.diagnosed, symptom, 1, None, False)
            elif symptom:
                decision = self._judge_fault(batch, record)
            elif batch.climb and (fault := self._divergence(batch.climb, record, has_ended=False)):
                decision = self.policy.decide_on_divergence(fault)
            elif batch.spiked:
                decision = self._judge_spike(batch, record)
        return self._act(batch, decision)

    def report_unapplied(self) -> None:
        """Warn of a NaN that no update has applied so far."""
        if (unapplied := self.unapplied) and not unapplied.is_reported:
            unapplied.is_reported = True
            if unapplied.fault:
                self.respond(unapplied.fault.ending("warning", Outcome("removed")), "warn")
            else:
                self.counts.count_unlocated("removed")

    def _wait_for_update(self, batch: BatchState) -> None:
        """Diagnose now, while the weights are the step's, and leave the action for later."""
        fault = None
        if self._removals.take(self.host.total_batch_idx):
            decision = self._judge_fault(batch, batch.recorded)
            if decision is None or decision[0].stage in ("optimizer", "state"):
                return self._act(batch, decision)
            fault = decision[0]
        self.unapplied = Unapplied(replace(batch), fault)
        if batch.symptom.is_removed:
            self.report_unapplied()
            self.unapplied = None
        return batch.clear()

    def _act(self, batch: BatchState, decision: Decision) -> None:
        symptom = batch.symptom
        batch.clear()
        if decision is None or decision[1] == "warn":
            is_applied = bool(symptom.gradients) and batch.scale is None
            self.weights.accept(weights=is_applied, buffers=symptom.results if decision else [])
        else:
            try:
                self._undo(batch, batch.recorded, decision[1])
            except RuntimeError as error:  # a sticky device error must not bury the finding
                decision = (
                    decision[0].ending("error", Outcome("no_undo", error=str(error))),
                    "raise",
                )
        if decision is not None:
            self.respond(*decision)

    def explain_exception(self, record: StepRecord, error: BaseException) -> None:
        """Find the value behind an exception. Other ranks may not have raised, and cannot help."""
        is_alone = self.host.world_size == 1
        if is_alone:
            self.weights.settle()
        options = replace(self._options(record), error=type(error))
        if fault := self.explainer.lone_fault(record, options, self.calm):
            if not fault.is_from_data:
                fault = self._ended_climb(record, is_alone) or fault
            self.respond(fault, "warn", shared=False)

    def explain_stand_in(self, batch: BatchState) -> None:
        """Look for a NaN that the step has handled itself. Each rank does so alone."""
        now, record, is_new = self.host.total_batch_idx, batch.recorded, not batch.is_examined
        options = replace(self._options(record), stand_in=batch.stand_in)
        batch.stand_in, batch.is_examined = None, True
        if is_new and record.obstacle is None and self._stand_ins.take(now):
            fault = self.explainer.lone_fault(record, options, self.calm)
            if fault and fault.is_handled:
                self._handled.append(now)
                if now - self._handled[0] + 1 != _MOST_DIAGNOSED_IN_A_ROW:
                    self._stand_ins.give_back()
                if not fault.is_from_data:
                    fault = self._ended_climb(record, self.host.world_size == 1) or fault
                is_curable = fault.cause == "divergence" and self.host.world_size == 1
                action: Action = "rollback" if is_curable and self.policy.may_roll_back else "warn"
                self.respond(replace(fault, severity="warning"), action, shared=False)

    def explain_unused_loss(self, record: StepRecord) -> None:
        """Locate a NaN that a user's loop has left out. Each rank does so alone."""
        if self._stand_ins.take(self.host.total_batch_idx):
            options = self._options(record)
            if fault := self.explainer.harmless_fault(record, options, Symptom(loss=True)):
                self.respond(replace(fault, severity="warning"), "warn", shared=False)

    def after_divergence(self, fault: Fault) -> Fault:
        """Give a fault the cause of a divergence that has been reported and has not ended."""
        return self._reported_climb(fault.position) or fault

    def _reported_climb(self, position: Position) -> Fault | None:
        for climb in self.climbs.values():
            if climb.diverged is not None and climb.curve.streak:
                return divergence_fault(position, continued(climb, climb.diverged))
        return None

    def _ended_climb(self, record: StepRecord, may_rerun: bool = True) -> Fault | None:
        """Return the divergence that a NaN is the end of, if there is one."""
        fault = self._reported_climb(record.position)
        if may_rerun and not self.policy.ignores("divergence"):
            for climb in self.climbs.values():
                fault = fault or self._divergence(climb, record, has_ended=True)
        return fault

    def _divergence(self, climb: Climb, record: StepRecord, *, has_ended: bool) -> Fault | None:
        options = replace(self._options(record), is_broken=has_ended)
        climb.diverged = self.explainer.divergence(record, options, climb)
        if climb.diverged is not None:
            return divergence_fault(record.position, climb.diverged)
        if not has_ended:
            climb.curve.acquit()
        return None

    def _judge_fault(self, batch: BatchState, record: StepRecord) -> Decision:
        is_chronic = self.policy.on_finding == "warn" and self.streak >= _MOST_DIAGNOSED_IN_A_ROW
        if is_chronic or self.weights.is_ruined():
            return None
        own, shared, options = batch.own_symptom, batch.symptom, self._options(record, batch.scale)
        # Inf in a buffer alone may be a mask or a sentinel, in a run that is healthy.
        is_nan = self.weights.ranks.any(self._has_nan_buffer(own))
        options.results = shared.results
        options.is_broken = bool(shared.loss or shared.gradients or shared.removed) or is_nan
        if shared.is_removed:  # the hooks that removed it would hide it from the rerun too
            record.step.hooks = "none"
        starts = [abs(each.curve.start) for each in self.climbs.values() if each.curve.points]
        usual = max(starts, default=None)
        with record.buffers_rewound(own.results):  # a signal handler may save meanwhile
            diverged = self._ended_climb(record) if options.is_broken else None
            scope = Scope(is_about_data=diverged is None, calm=self.calm, usual_loss=usual)
            fault = self.explainer.training_fault(record, options, own, shared, scope)
        if diverged and not (fault and fault.is_from_data):
            fault = diverged
        if fault and not (fault.was_rerun or options.is_broken or self._never_reruns(record)):
            self.respond(replace(fault, severity="note"), "warn")
            fault = None
        if fault is None:
            batch.is_bad = False
            return None
        if isinstance(fault.detail, NotReproduced) and batch.scan and not batch.scan.symptom:
            fault = replace(fault, detail=fault.detail._replace(follows="edit"))
        elif isinstance(fault.detail, NotReproduced) and fault.stage == "backward":
            fault = replace(fault, hooks=described(self.host.users_hooks("after_backward")))
        fault = self._after_first_updates(fault)
        if fault.stage == "state":
            self.weights.accept(weights=True, buffers=[])
            fault = self._blame_own_update(fault, record)
        if self.policy.ignores(fault.cause):
            self.respond(fault, "warn")  # which only notes that it has occurred
            return None
        reversible = self._is_reversible(batch, record)
        return self.policy.decide(fault, shared, self.streak + 1, batch.scale, reversible)

    def _after_first_updates(self, fault: Fault) -> Fault:
        """So early there is no history to show divergence, but the rate is the likeliest reason."""
        updates, is_in_data = self.weights.updates, getattr(fault.detail, "traits", ())
        if fault.cause != "overflow" or not fault.uses_weights or is_in_data:
            return fault
        rates = [
            float(g.get("lr") or 0) for each in self.host.optimizers for g in each.param_groups
        ]
        return (
            replace(fault, early=(updates, max(rates))) if 0 < updates <= _FIRST_UPDATES else fault
        )

    def _judge_spike(self, batch: BatchState, record: StepRecord) -> Decision:
        spiked, action = batch.spiked, self.policy.on_spike
        assert spiked is not None
        batch.is_bad = self.policy.drops_spikes
        if not (
            batch.is_bad
            or spiked.spike.value >= HUGE_GRADIENT
            or self._spikes.take(self.host.total_batch_idx)
        ):
            self.counts.count_unlocated("spike")
            return None
        # Located even if ignored: a huge gradient's samples explain the optimizer's overflow.
        fault = self.explainer.spike(record, self._options(record), spiked, self.calm)
        if self._is_a_new_objective(fault):
            batch.is_bad = False
            self.counts.spikes.restart(self.host.objective)
            return None
        batch.spike_fault = fault
        if action is None:
            return None
        return self.policy.apply(action, fault, self.streak + 1, self._is_reversible(batch, record))

    def _is_a_new_objective(self, spike: Fault) -> bool:
        """The last batch's loss has leapt too, after an ordinary update: the step has changed."""
        step = spike.position["global_step"] or 0
        is_next = self.calm is not None and (self.calm.position["global_step"] or 0) + 1 == step
        is_plain = self.host.world_size == 1 and not (self.calm and self.calm.step.updates_itself)
        if not (is_plain and spike.is_in_state and is_next and self.climbs):
            return False
        return all(
            has_left_the_weights_alone(climb, self.host.module, step)
            for climb in self.climbs.values()
        )

    def _never_reruns(self, record: StepRecord) -> bool:
        return self.weights.ranks.any(record.obstacle is not None)

    def _has_nan_buffer(self, symptom: Symptom) -> bool:
        state = dict(self.host.module.named_parameters()) | dict(self.host.module.named_buffers())
        return any(has_nan(state[name]) for name in symptom.results if name in state)

    def _blame_own_update(self, fault: Fault, record: StepRecord) -> Fault:
        """With several optimizers, the bad state may come from an update earlier in this batch."""
        parameter = dict(self.host.module.named_parameters()).get(name := fault.place or "")
        if parameter is None or not record.was_sound_before_update(parameter):
            return fault
        return explain_damage(record.position, name, Suspect(parameter), self.host.optimizers)

    def _is_reversible(self, batch: BatchState, record: StepRecord) -> bool:
        # Between two evaluations of its closure, LBFGS has moved the weights.
        return not self.weights.ranks.any(not record.is_reversible or batch.evaluations > 1)

    def _options(self, record: StepRecord, scale: float | None = None) -> RerunOptions:
        record.step.updates_made = self.host.global_step - (record.position["global_step"] or 0)
        factor = (scale or 1) / self.host.accumulation
        return RerunOptions(loss_factor=factor, weights=weights_over_time(record))

    def _undo(self, batch: BatchState, record: StepRecord, action: Action) -> None:
        if action == "skip":
            undo_batch(record)
            self.counts.count_skip()
        elif action == "rollback":
            undo_batch(record)
        else:
            record.restore_buffers()
        # After an exception too, or they would spoil the next run of a notebook's cell.
        clear_gradients(self.host.optimizers)
        self.host.module.zero_grad()
        if action != "raise":
            batch.is_dropped = True
            if batch.restore_metrics is not None:
                batch.restore_metrics()
