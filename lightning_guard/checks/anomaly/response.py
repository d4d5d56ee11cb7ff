"""Diagnose a training batch that failed its test, and act on the finding."""

from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT, Spike
from lightning_guard.checks.anomaly.detect.weight_scan import DamageWatch
from lightning_guard.checks.anomaly.explain.explainer import Investigator
from lightning_guard.checks.anomaly.explain.observer import Script
from lightning_guard.checks.anomaly.explain.optimizer import Suspect, explain_damage
from lightning_guard.checks.anomaly.fault_counts import Ledger
from lightning_guard.checks.anomaly.messages import NO_SYMPTOM, Symptom
from lightning_guard.checks.anomaly.policy import Action, Policy, Respond, escalated
from lightning_guard.engine.rerun.rerun import weights_over_time
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.threads import OtherThreads
from lightning_guard.engine.tensors.finite import has_nan
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position
from lightning_guard.hosts.trainer.drop_update import LoggedValues
from lightning_guard.hosts.trainer.step import optimizers_of

_SPIKES_LOCATED_AT_ONCE = 3
_BATCHES_PER_SPIKE_LOCATED = 200
_MOST_DIAGNOSED_IN_A_ROW = 50

Decision = tuple[Finding, Action] | None


@dataclass
class BatchState:
    """One training batch, and what its tests have shown so far.

    Attributes:
        symptom: What awaits a diagnosis, on any rank; `own_symptom` is this rank's share.
        spike: Likewise, with this rank's gradient norms by parameter.
        is_bad: It counts towards `patience`.
    """

    position: Position
    record: StepRecord | None = None
    logged: LoggedValues | None = None
    evaluations: int = 0
    has_backward: bool = False
    reaches_update: bool = False
    symptom: Symptom = NO_SYMPTOM
    own_symptom: Symptom = NO_SYMPTOM
    spike: tuple[Spike, dict[str, float]] | None = None
    spike_finding: Finding | None = None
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
        calm_arguments: Those of the latest ordinary step, to compare a spike with.
    """

    trainer: Trainer
    module: LightningModule
    investigator: Investigator
    damage: DamageWatch
    ledger: Ledger
    policy: Policy
    respond: Respond
    streak: int = 0
    calm_arguments: tuple[Any, ...] | None = None
    _spikes_located_until: float = 0

    def conclude(self, batch: BatchState) -> None:
        """Deal with the batch's symptom or spike. All ranks must call this."""
        record, symptom = batch.recorded, batch.symptom
        decision = self._judge_fault(batch, record) if symptom else self._judge_spike(batch, record)
        batch.symptom, batch.own_symptom, batch.spike = NO_SYMPTOM, NO_SYMPTOM, None
        if decision is None or decision[1] == "warn":
            is_applied = bool(symptom.gradients) and batch.scale is None
            self.damage.accept(weights=is_applied, buffers=symptom.results if decision else [])
        else:
            try:
                self._roll_back(batch, record, decision[1])
            except RuntimeError as error:  # a sticky device error must not bury the finding
                self.respond(escalated(decision[0], f"The rollback failed: {error}"), "raise")
        if decision is not None:
            self.respond(*decision)

    def explain_exception(self, record: StepRecord, error: Exception) -> None:
        """Find the NaN behind an exception, such as a distribution's refusal of its arguments."""
        if self.trainer.world_size == 1:  # other ranks are not here to rerun with us
            self.damage.settle()
            if finding := self.investigator.exception_fault(record, self._script(record), error):
                self.respond(finding, "warn")

    def _judge_fault(self, batch: BatchState, record: StepRecord) -> Decision:
        is_chronic = self.policy.on_finding == "warn" and self.streak >= _MOST_DIAGNOSED_IN_A_ROW
        if is_chronic or self.damage.is_ruined():
            return None
        script = self._script(record, batch.scale)
        script.results, script.reaches_update = batch.symptom.results, batch.reaches_update
        own, shared = batch.own_symptom, batch.symptom
        # Inf in a buffer alone may be a mask or a sentinel, in a run that is healthy.
        is_nan = self.damage.ranks.any(self._has_nan_buffer(own))
        script.is_broken = bool(shared.loss or shared.gradients) or is_nan
        # A signal handler may save a checkpoint meanwhile.
        with record.buffers_rewound(self.module, own.results):
            finding = self.investigator.training_fault(record, script, own, shared)
        is_unproven = finding is not None and "not_rerun" in finding.evidence
        if finding and is_unproven and not (script.is_broken or self._never_reruns(record)):
            self.respond(replace(finding, severity="note", cause="not_checked"), "warn")
            finding = None
        if finding is None:
            batch.is_bad = False
            return None
        if finding.stage == "state":
            self.damage.accept(weights=True, buffers=[])
            finding = self._blame_own_update(finding, record)
        reversible = self._is_reversible(batch, record)
        return self.policy.decide(finding, batch.symptom, self.streak + 1, batch.scale, reversible)

    def _judge_spike(self, batch: BatchState, record: StepRecord) -> Decision:
        assert batch.spike is not None
        spike, layer_norms = batch.spike
        action = "warn" if "spike" in self.policy.ignore else self.policy.on_spike
        batch.is_bad = action != "warn"
        if not (batch.is_bad or spike.value >= HUGE_GRADIENT or self._may_locate_spike()):
            self.ledger.count_unlocated_spike()
            return None
        # Located even if ignored: a huge gradient's samples explain the optimizer's overflow.
        finding = batch.spike_finding = self.investigator.spike(
            record, self._script(record), spike, layer_norms, self.calm_arguments
        )
        if "spike" in self.policy.ignore:
            return None
        return self.policy.apply(
            action, finding, self.streak + 1, self._is_reversible(batch, record)
        )

    def _never_reruns(self, record: StepRecord) -> bool:
        return self.damage.ranks.any(record.obstacle is not None)

    def _has_nan_buffer(self, symptom: Symptom) -> bool:
        state = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return any(has_nan(state[name]) for name in symptom.results if name in state)

    def _may_locate_spike(self) -> bool:
        """Ration the reruns, so that a wild run is not also a slow one."""
        now = self.trainer.fit_loop.total_batch_idx
        until = max(self._spikes_located_until, now) + _BATCHES_PER_SPIKE_LOCATED
        if until > now + _SPIKES_LOCATED_AT_ONCE * _BATCHES_PER_SPIKE_LOCATED:
            return False
        self._spikes_located_until = until
        return True

    def _blame_own_update(self, finding: Finding, record: StepRecord) -> Finding:
        """With several optimizers, the bad state may come from an update earlier in this batch."""
        name = finding.evidence.get("place", "")
        parameter = dict(self.module.named_parameters()).get(name)
        if parameter is None or not record.was_sound_before_update(parameter):
            return finding
        return explain_damage(record.position, name, Suspect(parameter), optimizers_of(self.module))

    def _is_reversible(self, batch: BatchState, record: StepRecord) -> bool:
        # Between two evaluations of its closure, LBFGS has moved the weights.
        return not self.damage.ranks.any(not record.is_reversible or batch.evaluations > 1)

    def _script(self, record: StepRecord, scale: float | None = None) -> Script:
        return Script(
            loss_factor=(scale or 1) / self.trainer.accumulate_grad_batches,
            weights=weights_over_time(record, self.module),
            steps_taken=self.trainer.global_step - (record.position["global_step"] or 0),
        )

    def _roll_back(self, batch: BatchState, record: StepRecord, action: Action) -> None:
        if action == "skip":
            record.undo_updates()
            record.snapshot.restore(OtherThreads(), random_streams=False)
            self.ledger.skipped_batches += 1
        else:
            record.restore_buffers(self.module)
        if action != "raise":  # after an exception the gradients are evidence
            batch.is_dropped = True
            for group in (
                g for optimizer in optimizers_of(self.module) for g in optimizer.param_groups
            ):
                for parameter in group["params"]:
                    parameter.grad = None
            if batch.logged is not None:
                batch.logged.restore()
