"""Diagnose a training batch that failed its test, and act on the finding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.update_damage import Suspect, explain_damage
from lightning_guard.checks.anomaly.fault import NO_SYMPTOM, Fault, Outcome, Spiked, Symptom
from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.checks.anomaly.policy import Action, Decision, Policy, Respond
from lightning_guard.engine.host import Host
from lightning_guard.engine.rerun.rerun import RerunOptions, weights_over_time
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.step import Step
from lightning_guard.engine.tensors.finite import has_nan
from lightning_guard.findings.finding import Position
from lightning_guard.remedies.skip import clear_gradients, undo_batch

_SPIKES_LOCATED_AT_ONCE = 3
_BATCHES_PER_SPIKE_LOCATED = 200
_MOST_DIAGNOSED_IN_A_ROW = 50


@dataclass
class BatchState:
    """One training batch, and what its tests have shown so far.

    Attributes:
        symptom: What awaits a diagnosis, on any rank; `own_symptom` is this rank's share.
        spiked: Likewise; `spike_fault` is its diagnosis.
        is_bad: It counts towards `patience`.
    """

    position: Position
    record: StepRecord | None = None
    restore_metrics: Callable[[], None] | None = None
    evaluations: int = 0
    has_backward: bool = False
    symptom: Symptom = NO_SYMPTOM
    own_symptom: Symptom = NO_SYMPTOM
    spiked: Spiked | None = None
    spike_fault: Fault | None = None
    scale: float | None = None
    is_bad: bool = False
    is_dropped: bool = False

    @property
    def recorded(self) -> StepRecord:
        assert self.record is not None
        return self.record


@dataclass
class Response:
    """Everything that follows a failed test.

    Attributes:
        streak: How many batches before this one were bad in a row.
        calm: The latest ordinary step, to compare a spike with.
    """

    host: Host
    explainer: Explainer
    weights: WeightScanner
    counts: FaultCounts
    policy: Policy
    respond: Respond
    streak: int = 0
    calm: tuple[Step, Any] | None = None
    _spikes_located_until: float = 0

    def conclude(self, batch: BatchState) -> None:
        """Deal with the batch's symptom or spike. All ranks must call this."""
        record, symptom = batch.recorded, batch.symptom
        decision = self._judge_fault(batch, record) if symptom else self._judge_spike(batch, record)
        batch.symptom, batch.own_symptom, batch.spiked = NO_SYMPTOM, NO_SYMPTOM, None
        if decision is None or decision[1] == "warn":
            is_applied = bool(symptom.gradients) and batch.scale is None
            self.weights.accept(weights=is_applied, buffers=symptom.results if decision else [])
        else:
            try:
                self._roll_back(batch, record, decision[1])
            except RuntimeError as error:  # a sticky device error must not bury the finding
                decision = (
                    decision[0].ending("error", Outcome("no_undo", error=str(error))),
                    "raise",
                )
        if decision is not None:
            self.respond(*decision)

    def explain_exception(self, record: StepRecord, error: Exception) -> None:
        """Find the NaN behind an exception, such as a distribution's refusal of its arguments."""
        if self.host.world_size == 1:  # other ranks are not here to rerun with us
            self.weights.settle()
            if fault := self.explainer.exception_fault(record, self._options(record), error):
                self.respond(fault, "warn")

    def _judge_fault(self, batch: BatchState, record: StepRecord) -> Decision:
        is_chronic = self.policy.on_finding == "warn" and self.streak >= _MOST_DIAGNOSED_IN_A_ROW
        if is_chronic or self.weights.is_ruined():
            return None
        own, shared, options = batch.own_symptom, batch.symptom, self._options(record, batch.scale)
        # Inf in a buffer alone may be a mask or a sentinel, in a run that is healthy.
        is_nan = self.weights.ranks.any(self._has_nan_buffer(own))
        options.results = shared.results
        options.is_broken = bool(shared.loss or shared.gradients) or is_nan
        with record.buffers_rewound(own.results):  # a signal handler may save meanwhile
            fault = self.explainer.training_fault(record, options, own, shared)
        if fault and not (fault.was_rerun or options.is_broken or self._never_reruns(record)):
            self.respond(replace(fault, severity="note"), "warn")
            fault = None
        if fault is None:
            batch.is_bad = False
            return None
        if fault.stage == "state":
            self.weights.accept(weights=True, buffers=[])
            fault = self._blame_own_update(fault, record)
        reversible = self._is_reversible(batch, record)
        return self.policy.decide(fault, shared, self.streak + 1, batch.scale, reversible)

    def _judge_spike(self, batch: BatchState, record: StepRecord) -> Decision:
        spiked, action = batch.spiked, self.policy.on_spike
        assert spiked is not None
        batch.is_bad = self.policy.drops_spikes
        if not (batch.is_bad or spiked.spike.value >= HUGE_GRADIENT or self._may_locate_spike()):
            self.counts.count_unlocated_spike()
            return None
        # Located even if ignored: a huge gradient's samples explain the optimizer's overflow.
        fault = self.explainer.spike(record, self._options(record), spiked, self.calm)
        batch.spike_fault = fault
        if action is None:
            return None
        return self.policy.apply(action, fault, self.streak + 1, self._is_reversible(batch, record))

    def _never_reruns(self, record: StepRecord) -> bool:
        return self.weights.ranks.any(record.obstacle is not None)

    def _has_nan_buffer(self, symptom: Symptom) -> bool:
        state = dict(self.host.module.named_parameters()) | dict(self.host.module.named_buffers())
        return any(has_nan(state[name]) for name in symptom.results if name in state)

    def _may_locate_spike(self) -> bool:
        """Ration the reruns, so that a wild run is not also a slow one."""
        now = self.host.total_batch_idx
        until = max(self._spikes_located_until, now) + _BATCHES_PER_SPIKE_LOCATED
        if until > now + _SPIKES_LOCATED_AT_ONCE * _BATCHES_PER_SPIKE_LOCATED:
            return False
        self._spikes_located_until = until
        return True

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

    def _roll_back(self, batch: BatchState, record: StepRecord, action: Action) -> None:
        if action == "skip":
            undo_batch(record)
            self.counts.skipped_batches += 1
        else:
            record.restore_buffers()
        if action != "raise":  # after an exception the gradients are evidence
            batch.is_dropped = True
            clear_gradients(self.host.optimizers)
            if batch.restore_metrics is not None:
                batch.restore_metrics()
