"""Follow a training batch from its start to its end, and test it at the right moments."""

import math
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.detect.step_scan import Examination, Examiner
from lightning_guard.checks.anomaly.metrics import Scalars
from lightning_guard.checks.anomaly.policy import is_routine_overflow
from lightning_guard.checks.anomaly.response import BatchState, Response
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.tensors.finite import non_finite
from lightning_guard.findings.outputs import training_position
from lightning_guard.hosts.trainer.drop_update import DropUpdate, LoggedValues
from lightning_guard.hosts.trainer.step import loss_of, optimizers_of


class TrainingWatch:
    """In automatic optimization a fault is diagnosed where it is found, before the update.

    A manually optimizing step cannot be rerun from inside itself, so there the remaining updates
    are dropped and the diagnosis follows when the step has returned.
    """

    def __init__(
        self, trainer: Trainer, module: LightningModule, recorder: Recorder, response: Response
    ) -> None:
        self.batch: BatchState | None = None
        self.response = response
        self.damage = response.damage
        self.scalars = Scalars(trainer, response.ledger)
        self._trainer = trainer
        self._module = module
        self._is_automatic = module.automatic_optimization
        self._recorder = recorder
        self._policy = response.policy
        self._examiner = Examiner(trainer, module, self.damage.ranks, recorder)
        self._most_updates_per_batch = 0
        # What an earlier batch of this accumulation window has left in the gradients.
        self._window: Literal["clean", "spike", "non-finite"] = "clean"
        self._before_dropped_batch: LoggedValues | None = None

    def begin_batch(self) -> None:
        self._unpoison_logged_values()
        self.batch = BatchState(training_position(self._trainer))

    def before_step(self, arguments: tuple[Any, ...], host_batch: Any) -> None:
        batch = self._open_batch()
        batch.evaluations += 1
        batch.record = self._recorder.record(batch.position, "training_step", arguments)
        batch.record.host_batch = host_batch
        if self._policy.drops_batches and batch.logged is None:
            batch.logged = LoggedValues(self._trainer)

    def after_step(self, output: Any) -> None:
        self._recorder.after_training_step()
        self._examiner.add_loss(loss_of(output))

    def after_manual_step(self, output: Any, needs_test: bool) -> None:
        batch = self._open_batch()
        self._recorder.after_training_step()
        if needs_test:
            self._examiner.add_loss(None if batch.has_backward else loss_of(output))
            self._test(batch, None)
        self._conclude(batch)

    def explain_exception(self, error: Exception) -> None:
        self.response.explain_exception(self._open_batch().recorded, error)

    def has_poisoned_a_buffer(self) -> bool:
        """Say whether the running batch has made a finite buffer non-finite."""
        if self.batch is None or (record := self.batch.record) is None:
            return False
        buffers = self._recorder.changed_buffers(())
        return any(map(record.was_finite, non_finite(buffers, self._module.device)))

    def before_manual_backward(self, loss: Tensor) -> None:
        if self.batch:
            self.batch.has_backward = True
            self._examiner.add_loss(loss)

    def after_manual_backward(self) -> None:
        if self.batch:
            self._examiner.measure_before_clipping()

    def before_update(self, optimizer: Optimizer) -> None:
        batch = self._open_batch()
        result = self._test(batch, optimizer)
        self._window, batch.reaches_update = "clean", True
        if self._is_automatic:
            self._conclude(batch)
            if batch.is_dropped:
                raise DropUpdate
        else:
            self._hold_manual_update(batch, optimizer)
        self.damage.before_update(
            batch.position, optimizer, result.parameters, result.gradient_norm
        )

    def before_raw_update(self, optimizer: Optimizer) -> None:
        """Test an update that bypasses Lightning. With no gradients, an optimizer does nothing."""
        try:
            self.before_update(optimizer)
        except DropUpdate:
            optimizer.zero_grad(set_to_none=True)

    def after_custom_clipping(self, optimizer: Optimizer) -> None:
        """Test once more, since the module's own clipping may divide by a norm of 0."""
        batch = self._open_batch()
        result = self._examiner.examine(batch.recorded, optimizer, [])
        if result.symptom and result.scale is None and not batch.is_bad:
            self._note_symptom(batch, result)
            self._window = "clean"
            self._conclude(batch)
            if batch.is_dropped:
                raise DropUpdate

    def after_accumulating(self) -> None:
        self._test(batch := self._open_batch(), None)
        self._conclude(batch)

    def end_batch(self) -> None:
        if (batch := self.batch) is None:
            return
        self.batch = None
        if (record := batch.record) is not None:
            self._most_updates_per_batch = max(self._most_updates_per_batch, len(record.updates))
            if not (batch.is_bad or batch.spike_finding or record.obstacle):
                self.response.calm_arguments = record.arguments
        if batch.is_bad:
            self.response.streak += 1
        elif self._window != "non-finite":
            self.response.streak = 0
        self.damage.after_batch(batch.spike_finding)
        self.scalars.end_batch()

    def pause(self) -> None:
        """Settle what is open, before validation or at the end of an epoch."""
        self._unpoison_logged_values()
        self._examiner.watch_all_buffers_but(self.damage.poisoned_buffers)
        self.damage.settle()

    def _open_batch(self) -> BatchState:
        assert self.batch is not None
        return self.batch

    def _test(self, batch: BatchState, optimizer: Optimizer | None) -> Examination:
        result = self._examiner.examine(batch.recorded, optimizer, self.damage.unread)
        if result.all_finite:
            self.damage.dismiss()
        else:
            self.damage.settle()
        series = 0 if self._is_automatic else self._series_of(optimizer)
        if result.trains_new and self.damage.updates:
            self.response.ledger.spikes.restart(series)
        self.scalars.add(result.gradient_norm, result.names, result.norms)
        if not result.all_finite and result.symptom:
            self._note_symptom(batch, result)
        elif self._window == "clean" and not batch.is_bad:
            self._look_for_spike(batch, result, series)
        return result

    def _series_of(self, optimizer: Optimizer | None) -> int:
        # Accumulating batches of a manual step have no optimizer, and a series of their own.
        optimizers = optimizers_of(self._module)
        return optimizers.index(optimizer) if optimizer in optimizers else -1

    def _note_symptom(self, batch: BatchState, result: Examination) -> None:
        symptom = result.symptom
        if self._window == "non-finite" and not (symptom.loss or symptom.results):
            return
        batch.is_bad, batch.scale = True, batch.scale or result.scale
        if symptom.gradients and self._is_automatic:
            self._window = "non-finite"
        if not is_routine_overflow(symptom, result.scale):
            batch.symptom |= symptom
            batch.own_symptom |= result.own

    def _look_for_spike(self, batch: BatchState, result: Examination, series: int) -> None:
        judge, norm = self.response.ledger.spikes.judge, result.gradient_norm
        of_loss = judge("loss", series, result.loss) if math.isfinite(result.loss) else None
        of_gradient = judge("gradient norm", series, norm) if 0 < norm < math.inf else None
        spike = of_gradient if norm >= HUGE_GRADIENT else of_loss or of_gradient
        if spike and (norm >= HUGE_GRADIENT or "spike" not in self._policy.ignore):
            batch.spike = batch.spike or (spike, dict(zip(result.names, result.norms, strict=True)))
            if self._is_automatic:
                self._window = "spike"

    def _hold_manual_update(self, batch: BatchState, optimizer: Optimizer) -> None:
        """Drop the update, or save what it changes if the rest of the batch may need that."""
        record, symptom, policy = batch.recorded, batch.symptom, self._policy
        scaler_copes = batch.scale is not None and policy.on_finding != "skip"
        is_fatal = bool(symptom.loss or symptom.gradients) and not scaler_copes
        is_unwanted = batch.spike is not None and "spike" not in policy.ignore
        if (is_fatal and policy.on_finding != "warn") or (
            is_unwanted and policy.on_spike != "warn"
        ):
            record.updates.append(None)
            raise DropUpdate
        expected = max(len(optimizers_of(self._module)), self._most_updates_per_batch)
        if symptom or batch.spike or len(record.updates) + 1 < expected:
            record.keep_update(optimizer, with_state=policy.may_skip)
        else:
            record.skip_update("the weights from before its last update were not kept")

    def _conclude(self, batch: BatchState) -> None:
        if batch.symptom or batch.spike:
            self.response.conclude(batch)
            # DDP hands a poisoned buffer to the other ranks, where it must not count as new.
            self._examiner.watch_all_buffers_but(self.damage.poisoned_buffers)
            if batch.is_dropped:
                self._window, self._before_dropped_batch = "clean", batch.logged

    def _unpoison_logged_values(self) -> None:
        """Restore once more, since `on_train_batch_end` hooks may have logged the bad loss."""
        if self._before_dropped_batch is not None:
            self._before_dropped_batch.restore()
            self._before_dropped_batch = None
