"""Follow a training batch from its start to its end, and test it at the right moments."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.batch_state import BatchState, TrainingState
from lightning_guard.checks.anomaly.detect.loss_history import LossHistory
from lightning_guard.checks.anomaly.detect.silent_failures import MissingLoss
from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.metrics import AnomalyMetrics
from lightning_guard.checks.anomaly.policy import SKIPPING
from lightning_guard.checks.anomaly.response import Response
from lightning_guard.engine.events import DropUpdate
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step
from lightning_guard.engine.tensors.finite import is_finite, non_finite
from lightning_guard.findings.fields import Position

_ORDINARY_BEFORE_QUICK = 3
"""Otherwise a loop that accumulates or alternates losses would keep switching between the tests."""


class TrainingDetector:
    """In automatic optimization a fault is diagnosed where it is found, before the update.

    A manually optimizing step cannot be rerun from inside itself, so there the remaining updates
    are dropped and the diagnosis follows when the step has returned.

    In a user's loop the test follows the backward pass, before the loop's own code can hide a
    value or fail on it.

    The user's code may still remove a NaN, or leave its update out. So where such code is to come,
    the fault is diagnosed at once, and the run ends only if the NaN reaches an update.

    A batch that only accumulates may be *held*: it is measured, and judged with the next test.
    """

    def __init__(
        self, runner: Runner, state: TrainingState, recorder: Recorder, explainer: Explainer
    ) -> None:
        self.state, self.weights, self._scanner = state, state.weights, state.scanner
        self._host = host = state.host
        self._policy, self._recorder, self._rows = state.policy, recorder, explainer.rows
        self.response = Response(runner, state, explainer)
        self.metrics = state.reporter.metrics = AnomalyMetrics(host, state.reporter.counts)
        self._missing_loss, self._recovery = MissingLoss(runner), self.response.recovery
        self._is_automatic, self._edits_gradients = True, host.edits_gradients
        self._most_updates_per_batch = self._objective = self._ordinary_batches = 0
        self._held: list[BatchState] = []
        is_special = host.scaler or host.world_size > 1 or host.parallelism.is_sharded
        self._may_be_quick = not (is_special or self._policy.drops_batches)

    def is_damaged(self) -> bool:
        """Say whether a checkpoint would hold damage, also from a step that no test has seen."""
        with self._host.outputs.tolerating("could not scan the weights before a checkpoint"):
            is_alone = self._host.world_size == 1
            scan = self.response.scan_weights if is_alone else self.weights.is_damaged_here
            if scan():
                return True
            untested = self._held[0] if self._held else self.state.batch
            if untested is None or (record := untested.record) is None:
                return False
            buffers = non_finite(self._recorder.changed_buffers(()), record.device)
            return any(map(record.was_finite, buffers))
        return False

    def begin(self) -> None:
        if self._recovery.is_due(self._host.global_step):
            self._recovery.keep()

    def begin_batch(self, position: Position | None = None) -> None:
        self._restore_metrics()
        self.state.batch = BatchState(position or self._host.training_position())
        if self._host.objective != self._objective:
            self._objective, self._ordinary_batches = self._host.objective, 0

    def before_step(
        self, step: Step, inputs: Any, cpu_batch: dict[str, Tensor], record: StepRecord | None
    ) -> None:
        batch = self._open_batch()
        self._is_automatic = not step.updates_itself
        batch.evaluations, batch.scan = batch.evaluations + 1, None
        batch.record = record or self._recorder.record(batch.position, step, inputs)
        batch.record.cpu_batch = cpu_batch
        if self._policy.drops_batches and batch.restore_metrics is None:
            batch.restore_metrics = self._host.remember_metrics()

    def after_step(self, loss: Tensor | None) -> None:
        self._recorder.after_training_step()
        if loss is None or loss.grad_fn is None:  # now, since backward may fail on it
            batch = self._open_batch()
            batch.has_loss = loss is not None
            batch.stand_in = math.nan if loss is None else float(loss.detach().sum())
            self.response.explain_stand_in(batch)

    def after_own_updates(self, needs_test: bool) -> None:
        batch = self._open_batch()
        self._recorder.after_training_step()
        if needs_test:
            self._test(batch, None)
        if not (batch.has_backward or batch.recorded.updates):
            batch.stand_in, batch.has_loss = math.nan, False
        self._conclude(batch, is_final=batch.is_applied or not batch.has_backward)

    def explain_exception(self, error: BaseException) -> None:
        if self._host.world_size == 1:
            self.response.read_weights()
        fault = self.response.diagnoser.behind_exception(self._open_batch().recorded, error)
        self.response.respond(fault, shared=False)

    def before_own_backward(self) -> None:
        if self.state.batch:
            self.state.batch.has_backward = True

    def before_edits(self) -> None:
        if self.state.batch:
            for_metrics = self.metrics.is_active and not self._is_automatic
            self._scanner.measure_before_edits(for_metrics=for_metrics)

    def before_loops_code(self) -> None:
        batch = self._open_batch()
        batch.scan = self._test(batch, None)
        self._conclude_or_drop(batch, is_final=False)

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        batch = self._open_batch()
        scan = batch.scan and self._scanner.narrowed(batch.scan, optimizer)
        scan = scan or self._test(batch, optimizer)
        self.state.window = "clean"
        if is_final:
            batch.recorded.step.hooks = "before_update"
        self._recovery.before_update(optimizer)
        if batch.evaluations == 1:  # LBFGS's later ones are trials
            self._follow_loss(batch, optimizer, scan)
        if is_final:
            self._settle_unapplied(batch, optimizer)
        if self._is_automatic:
            self._conclude_or_drop(batch, is_final=is_final)
        else:
            batch.is_applied |= bool(batch.symptom)
            self._vet_manual_update(batch, optimizer)
        if self._may_be_quick and self._is_automatic and self._scanner.is_plain(scan):
            batch.update = optimizer, scan
        self.weights.before_update(batch.position, optimizer, scan.parameters, scan.gradient_norm)

    def after_clipping(self, optimizer: Optimizer) -> None:
        """Test once more, since the module's own clipping may divide by a norm of 0."""
        batch = self._open_batch()
        (result,) = self._scanner.scan(batch.recorded, optimizer, [])
        batch.recorded.step.hooks = "before_update"
        self._settle_unapplied(batch, optimizer)
        if result.symptom and result.scale is None and not batch.is_bad:
            self._note_symptom(batch, result)
        self.state.window = "clean"
        self._conclude_or_drop(batch, is_final=True)

    def after_accumulating(self) -> None:
        self._test(batch := self._open_batch(), None)
        self._conclude(batch, is_final=not self._edits_gradients)

    def hold(self) -> None:
        batch = self._open_batch()
        self._scanner.hold(batch.recorded, self.weights.unread)
        self._recorder.hold(batch.recorded)
        batch.rows = self._rows.bookmark()
        self._held.append(batch)

    def catch_up(self) -> None:
        """Test the accumulated batches now, without waiting for their update."""
        self._judge_held(self._scanner.scan(None, None, []))

    def after_unused_step(self, losses: list[Tensor]) -> None:
        """Test a step whose loop ran no backward pass, so that a bad loss has reached no weight."""
        self._test(batch := self._open_batch(), None)
        is_bad = not (batch.symptom or all(map(is_finite, losses)))
        if fault := is_bad and self.response.diagnoser.behind_unused_loss(batch.recorded):
            self.response.respond(fault, shared=False)
        self._conclude(batch, is_final=False)

    def end_batch(self) -> float:
        """Return for how many of the next steps the quick test can serve."""
        batch, self.state.batch = self.state.batch, None
        if batch is None:
            return 0
        is_unusual = batch.is_bad or batch.spike_fault or batch.stand_in is not None
        is_ordinary = batch.update and batch.evaluations == 1 and not is_unusual
        self._ordinary_batches = self._ordinary_batches + 1 if is_ordinary else 0
        if self._held:  # this batch is one of them, and is counted when they are judged
            return 0
        self._count(batch)
        if self.weights.after_batch() or batch.spike_fault:
            self.response.read_weights(batch.spike_fault)
        self.metrics.end_batch()
        step = self._host.global_step
        if self._recovery.is_due(step) and not (batch.is_bad or self._host.is_accumulating):
            self._recovery.keep()
        if self._ordinary_batches < _ORDINARY_BEFORE_QUICK or not batch.update:
            return 0
        if self.state.unapplied or len(self._host.optimizers) > 1:
            return 0
        return min(
            self.metrics.idle_batches,
            self._recovery.idle_updates(step),
            self.state.spikes.steady_steps(self._host.objective),
            self.state.histories[batch.update[0]].idle_updates,
            self.weights.idle_updates(batch.update[0]),
        )

    def enter_test(self, scan: Scan) -> None:
        """Do what `before_loops_code` would have, for a batch that the quick test has passed."""
        self._scanner.losses = []
        batch = self._open_batch()
        batch.scan = self._judge(batch, None, scan)

    def pause(self) -> None:
        """Settle what is open, before validation or at the end of an epoch."""
        self._restore_metrics()
        self.response.report_unapplied()
        self._scanner.watch_all_buffers_but(self.weights.poisoned_buffers)
        self.response.read_weights()
        if self.weights.ranks.world_size > 1 and self._host.saves_checkpoints:
            self.response.scan_weights()  # now, since no rank may wait for another while it saves

    def end(self) -> None:
        response, unapplied = self.response, self.state.unapplied
        # A loop that has shown us no update may be about to apply a NaN that is still there.
        if unapplied and not self.weights.updates and self._scanner.bad_gradients(None):
            self.state.unapplied = None
            response.handle(unapplied)
        response.report_unapplied()
        self._missing_loss.judge(has_ended=True)
        response.scan_weights()  # reports what no scan has seen yet
        self.metrics.flush()

    def _open_batch(self) -> BatchState:
        assert self.state.batch is not None
        return self.state.batch

    def _count(self, batch: BatchState) -> None:
        if (record := batch.record) is not None:
            self._most_updates_per_batch = max(self._most_updates_per_batch, len(record.updates))
            if not (batch.is_bad or batch.spike_fault or record.obstacle):
                earlier = EarlierStep(record.position, record.step, record.batch)
                self.state.ordinary[self._objective] = earlier
        self._missing_loss.count(batch.has_loss)
        if batch.is_bad:
            self.state.streak += 1
        elif self.state.window != "non-finite":
            self.state.streak = 0

    def _test(self, batch: BatchState, optimizer: Optimizer | None) -> Scan:
        results = self._scanner.scan(batch.recorded, optimizer, self.weights.unread)
        if self._held and self._judge_held(results):
            batch.is_dropped = True
            raise DropUpdate
        return self._judge(batch, optimizer, next(results))

    def _judge_held(self, results: Iterator[Scan]) -> bool:
        """Judge the held batches in order, and return whether one of them has ended the run."""
        held, self._held = self._held, []
        self._recorder.release()
        for batch, result in zip(held, results, strict=False):
            with self._rows.as_at(batch.rows):
                self._judge(batch, None, result)
                self._conclude(batch, is_final=not self._edits_gradients)
            self._count(batch)
            if batch.is_dropped:
                return True
        return False

    def _judge(self, batch: BatchState, optimizer: Optimizer | None, result: Scan) -> Scan:
        if result.all_finite:
            self.weights.dismiss()
        else:
            self.response.read_weights()
            if batch.is_dropped:  # by a rollback
                return result
        if self.state.unapplied and not (optimizer or result.symptom.gradients):
            self._settle_unapplied(batch, None)
        series = self._objective if self._is_automatic else self._series_of(optimizer)
        if result.trains_new and self.weights.updates:
            self.state.spikes.restart(series)
        self.metrics.add(result, series=series)
        if not result.all_finite and result.symptom:
            self._note_symptom(batch, result)
        elif self.state.window == "clean" and not batch.is_bad:
            self._test_for_spike(batch, result, series)
            if result.losses and not (result.losses[-1] and result.gradient_norm):
                batch.stand_in = result.losses[-1]
        return result

    def _follow_loss(self, batch: BatchState, optimizer: Optimizer, result: Scan) -> None:
        if (history := self.state.histories.get(optimizer)) is None:
            history = self.state.histories[optimizer] = LossHistory(self._host, optimizer)
        if not (batch.is_dropped or result.symptom) and math.isfinite(result.loss):
            step = batch.position["global_step"] or 0
            is_suspect = history.add(step, result.loss, result.parameters)
            if is_suspect and not self._policy.ignores("divergence"):
                batch.rising = batch.rising or history
            if history.diverged is not None:
                batch.spiked = None

    def _series_of(self, optimizer: Optimizer | None) -> int:
        # Accumulating batches of a manual step have no optimizer, and a series of their own.
        optimizers = self._host.optimizers
        return optimizers.index(optimizer) if optimizer in optimizers else -1

    def _note_symptom(self, batch: BatchState, result: Scan) -> None:
        symptom = result.symptom
        is_old = self.state.window == "non-finite" and not symptom.loss
        if (is_old or self.state.unapplied) and not symptom.results:
            return
        batch.is_bad, batch.scale = True, batch.scale or result.scale
        if symptom.gradients and self._is_automatic:
            self.state.window = "non-finite"
        # Otherwise a GradScaler is only searching for its scale.
        if symptom.loss or symptom.results or (result.scale or 0) < 1:
            batch.symptom |= symptom
            batch.own_symptom |= result.own

    def _test_for_spike(self, batch: BatchState, result: Scan, series: int) -> None:
        judge, norm = self.state.spikes.judge, result.gradient_norm
        of_loss = judge("loss", series, result.loss) if math.isfinite(result.loss) else None
        of_gradient = judge("gradient norm", series, norm) if 0 < norm < math.inf else None
        spike = of_gradient if norm >= HUGE_GRADIENT else of_loss or of_gradient
        if spike and (norm >= HUGE_GRADIENT or self._policy.spike_action):
            norms = zip(result.names, result.norms, strict=True)
            largest = max(norms, key=lambda pair: pair[1], default=None)
            batch.spiked = batch.spiked or spike._replace(largest=largest)
            if self._is_automatic:
                self.state.window = "spike"

    def _vet_manual_update(self, batch: BatchState, optimizer: Optimizer) -> None:
        """Drop the update, or save what it changes if the rest of the batch may need that."""
        record, symptom, policy = batch.recorded, batch.symptom, self._policy
        scaler_copes = batch.scale is not None and policy.on_finding not in SKIPPING
        is_removed = symptom.is_removed and policy.on_finding not in SKIPPING
        is_fatal = bool(symptom.loss or symptom.gradients or symptom.removed)
        is_fatal = is_fatal and not (scaler_copes or is_removed)
        is_fatal = (is_fatal and policy.on_finding != "warn") or batch.is_dropped
        if is_fatal or (batch.spiked and policy.drops_spikes):
            record.updates.append(None)
            raise DropUpdate
        expected = max(len(self._host.optimizers), self._most_updates_per_batch)
        if symptom or batch.spiked or batch.rising or len(record.updates) + 1 < expected:
            record.keep_update(optimizer, with_state=policy.may_skip)
        else:
            record.skip_update("the weights from before its last update were not kept")

    def _settle_unapplied(self, batch: BatchState, optimizer: Optimizer | None) -> None:
        """See whether the user's code has removed an earlier NaN, or it reaches this update."""
        response, scanner = self.response, self._scanner
        if (earlier := self.state.unapplied) is None:
            return
        # A loss can be NaN beside finite gradients, and then there is nothing to remove.
        goes_ahead = earlier.record is batch.record and not earlier.symptom.gradients
        if optimizer and (goes_ahead or scanner.bad_gradients(optimizer)):
            self.state.unapplied, batch.diagnosed = None, earlier.diagnosed
            batch.symptom, batch.own_symptom = earlier.symptom, earlier.own_symptom
            batch.record, batch.is_bad = batch.record if batch.diagnosed else earlier.record, True
        elif not scanner.bad_gradients(None):
            response.report_unapplied()
            self.state.unapplied, self.state.window = None, "clean"

    def _conclude(self, batch: BatchState, *, is_final: bool) -> None:
        if batch.stand_in is not None and not batch.symptom:
            self.response.explain_stand_in(batch)
        if batch.symptom or batch.spiked or batch.rising:
            self.response.handle(batch, is_final=is_final)
            # DDP hands a poisoned buffer to the other ranks, where it must not count as new.
            self._scanner.watch_all_buffers_but(self.weights.poisoned_buffers)
            if batch.is_dropped:
                self.state.window, self.state.restore_metrics = "clean", batch.restore_metrics

    def _conclude_or_drop(self, batch: BatchState, *, is_final: bool) -> None:
        self._conclude(batch, is_final=is_final)
        if batch.is_dropped:
            raise DropUpdate

    def _restore_metrics(self) -> None:
        restore, self.state.restore_metrics = self.state.restore_metrics, None
        if restore is not None:
            restore()
