"""Choose the diagnosis for a training batch that has failed its test."""

from collections import deque
from dataclasses import dataclass, replace

from lightning_guard.checks.anomaly.detect.batch_state import BatchState, TrainingState
from lightning_guard.checks.anomaly.detect.loss_history import LossHistory
from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT, Spike
from lightning_guard.checks.anomaly.explain.between_steps import users_hooks
from lightning_guard.checks.anomaly.explain.blame import Scope
from lightning_guard.checks.anomaly.explain.divergence import (
    divergence_fault,
    explain_rise,
    has_left_the_weights_alone,
)
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.observer import state_of
from lightning_guard.checks.anomaly.explain.spike import explain_spike
from lightning_guard.checks.anomaly.explain.update_damage import Suspect, explain_damage
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.engine.rerun.rerun import RerunOptions, weights_over_time
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.tensors.finite import has_nan
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import counted

_MOST_DIAGNOSED_IN_A_ROW = 50
_FIRST_UPDATES = 10


@dataclass
class RerunAllowance:
    """Allows three reruns at once and then one in so many batches, in case faults are frequent."""

    batches_each: int
    _used_until: float = 0

    def take(self, now: int) -> bool:
        until = max(self._used_until, now) + self.batches_each
        if until > now + 3 * self.batches_each:
            return False
        self._used_until = until
        return True

    def give_back(self) -> None:
        self._used_until -= self.batches_each


class Diagnoser:
    """Decides which reruns a batch is worth, and whether divergence is the real cause."""

    def __init__(self, state: TrainingState, explainer: Explainer) -> None:
        self._state, self._host, self._policy = state, state.host, state.policy
        self._explainer, self._ranks = explainer, explainer.ranks
        self._spikes, self._stand_ins = RerunAllowance(200), RerunAllowance(500)
        self._handled: deque[int] = deque(maxlen=_MOST_DIAGNOSED_IN_A_ROW)

    def diagnose(self, batch: BatchState) -> Fault | None:
        """Explain a NaN, a rising loss or a spike, in that order. All ranks must call this."""
        if batch.symptom:
            return self._non_finite(batch, batch.recorded)
        diverged = batch.rising and self._divergence(batch.rising, batch.recorded, has_ended=False)
        return diverged or (batch.spiked and self._spike(batch, batch.spiked))

    def behind_exception(self, record: StepRecord, error: BaseException) -> Fault | None:
        """Find the value behind an exception. Other ranks may not have raised, and cannot help."""
        return self._alone(record, replace(self._options(record), error=type(error)))

    def behind_stand_in(self, batch: BatchState) -> Fault | None:
        """Look for a NaN that the step has handled itself. Each rank does so alone."""
        now, record, is_new = self._host.total_batch_idx, batch.recorded, not batch.is_examined
        options = replace(self._options(record), stand_in=batch.stand_in)
        batch.stand_in, batch.is_examined = None, True
        if not (is_new and record.obstacle is None and self._stand_ins.take(now)):
            return None
        if fault := self._alone(record, options):
            self._handled.append(now)
            if now - self._handled[0] + 1 != _MOST_DIAGNOSED_IN_A_ROW:
                self._stand_ins.give_back()
        return fault and replace(fault, severity="warning")

    def behind_unused_loss(self, record: StepRecord) -> Fault | None:
        """Locate a NaN that a user's loop has left out. Each rank does so alone."""
        if not self._stand_ins.take(self._host.total_batch_idx):
            return None
        return self._explainer.harmless_fault(record, self._options(record), Symptom(loss=True))

    def reported_divergence(self, position: Position) -> Fault | None:
        """Return a divergence that has been reported and goes on, as the cause of a NaN."""
        for history in self._state.histories.values():
            if history.diverged is not None and history.curve.streak:
                diverged = history.diverged._replace(scaled_back=None)
                return divergence_fault(position, history, diverged, has_ended=True)
        return None

    def _alone(self, record: StepRecord, options: RerunOptions) -> Fault | None:
        fault = self._explainer.lone_fault(record, options, self._state.last_ordinary)
        if fault is None or (options.stand_in is not None and not fault.is_handled):
            return None
        may_rerun = self._host.world_size == 1
        return fault if fault.is_from_data else self._ended_divergence(record, may_rerun) or fault

    def _non_finite(self, batch: BatchState, record: StepRecord) -> Fault | None:
        state, host = self._state, self._host
        is_chronic = self._policy.on_finding == "warn" and state.streak >= _MOST_DIAGNOSED_IN_A_ROW
        if is_chronic or state.weights.is_ruined():
            return None
        own, shared, options = batch.own_symptom, batch.symptom, self._options(record, batch.scale)
        # Inf in a buffer alone may be a mask or a sentinel, in a run that is healthy.
        tensors = state_of(host.module) if own.results else {}
        is_nan = self._ranks.any(any(has_nan(tensors[n]) for n in own.results if n in tensors))
        options.results = shared.results
        options.is_broken = bool(shared.loss or shared.gradients or shared.removed) or is_nan
        if shared.is_removed:  # the hooks that removed it would hide it from the rerun too
            record.step.hooks = "none"
        starts = [abs(each.curve.start) for each in state.histories.values() if each.curve.points]
        with record.buffers_rewound(own.results):  # a signal handler may save meanwhile
            diverged = self._ended_divergence(record) if options.is_broken else None
            scope = Scope(
                is_about_data=diverged is None,
                ordinary=state.last_ordinary,
                usual_loss=max(starts, default=None),
                was_edited=bool(batch.scan and not batch.scan.symptom),
                hooks=[f.__qualname__ for f in users_hooks(host, "after_backward")],
            )
            fault = self._explainer.training_fault(record, options, own, shared, scope)
        if diverged and not (fault and fault.is_from_data):
            fault = diverged
        is_unproven = fault and not (fault.was_rerun or options.is_broken)
        if fault and is_unproven and not self._ranks.any(record.obstacle is not None):
            self._state.reporter.report(replace(fault, severity="note"))
            fault = None
        if fault is None:
            batch.is_bad = False
            return None
        if fault.stage == "state":
            state.weights.accept(weights=True, buffers=[])
            return self._blame_own_update(fault, record)
        return self._blame_first_updates(fault)

    def _ended_divergence(self, record: StepRecord, may_rerun: bool = True) -> Fault | None:
        """Return the divergence that a NaN is the end of, if there is one."""
        fault = self.reported_divergence(record.position)
        if may_rerun and not self._policy.ignores("divergence"):
            for history in self._state.histories.values():
                fault = fault or self._divergence(history, record, has_ended=True)
        return fault

    def _divergence(
        self, history: LossHistory, record: StepRecord, *, has_ended: bool
    ) -> Fault | None:
        options = replace(self._options(record), is_broken=has_ended)
        history.diverged = explain_rise(self._explainer, record, options, history)
        if history.diverged is not None:
            return divergence_fault(record.position, history, history.diverged, has_ended=has_ended)
        if not has_ended:
            history.curve.note_other_cause()
        return None

    def _blame_first_updates(self, fault: Fault) -> Fault:
        """Suspect the learning rate of an overflow that comes too early to show as divergence."""
        updates = self._state.weights.updates
        is_early = 0 < updates <= _FIRST_UPDATES
        if not (is_early and fault.cause == "overflow" and fault.may_be_from_weights):
            return fault
        groups = (group for each in self._host.optimizers for group in each.param_groups)
        rate = max(float(group.get("lr") or 0) for group in groups)
        hint = (
            f"This comes after only {counted(updates, 'update')} at a learning rate of {rate:.3g}, "
            "which may have blown up the weights: lower the learning rate, or warm it up."
        )
        return replace(fault, hint=f"{hint} {fault.hint}", harms_model=True)

    def _blame_own_update(self, fault: Fault, record: StepRecord) -> Fault:
        """Blame an update earlier in this batch for bad state, if there are several optimizers."""
        parameter = dict(self._host.module.named_parameters()).get(name := fault.place or "")
        if parameter is None or not record.was_sound_before_update(parameter):
            return fault
        return explain_damage(record.position, name, Suspect(parameter), self._host.optimizers)

    def _spike(self, batch: BatchState, spike: Spike) -> Fault | None:
        record, batch.is_bad = batch.recorded, self._policy.drops_spikes
        is_needed = batch.is_bad or spike.value >= HUGE_GRADIENT
        if not (is_needed or self._spikes.take(self._host.total_batch_idx)):
            self._state.reporter.counts.count_unlocated("spike")
            return None
        # Located even if ignored: a huge gradient's samples explain the optimizer's overflow.
        ordinary = self._state.last_ordinary
        fault = explain_spike(self._explainer, record, self._options(record), spike, ordinary)
        if self._is_a_new_objective(fault):
            batch.is_bad = False
            self._state.spikes.restart(self._host.objective)
            return None
        batch.spike_fault = fault
        return fault

    def _is_a_new_objective(self, spike: Fault) -> bool:
        """Say whether the loss function has changed, so that the last batch's loss leaps too."""
        step, last = spike.position["global_step"] or 0, self._state.last_ordinary
        histories = self._state.histories.values()
        if not (last and histories and spike.is_in_state and self._host.world_size == 1):
            return False
        is_next = (last.position["global_step"] or 0) + 1 == step and not last.step.updates_itself
        return is_next and all(has_left_the_weights_alone(each, step) for each in histories)

    def _options(self, record: StepRecord, scale: float | None = None) -> RerunOptions:
        record.step.updates_made = self._host.global_step - (record.position["global_step"] or 0)
        factor = (scale or 1) / self._host.accumulation
        return RerunOptions(loss_factor=factor, weights=weights_over_time(record))
