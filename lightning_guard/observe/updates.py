"""Sample each optimizer's updates, and trace a step when gradients are missing or have shrunk."""

from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.engine.monitor import BatchMonitor, Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import (
    EARLY_SAMPLES,
    ROUTINE_EVERY,
    has_outlasted,
    is_sampled,
    patience_at_the_end,
    updates_until_sample,
)
from lightning_guard.observe.elements import PendingCopy, gradients_of, request_norms
from lightning_guard.observe.frozen_parts import FrozenParts
from lightning_guard.observe.gradient_flow.tracing import GradientTrace, Reruns
from lightning_guard.observe.missing_gradients import GradientHistory, MissingGradients
from lightning_guard.observe.movement import Movement, RateSchedule
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.scaled_clipping import ClippingTrace, ShrunkGradient
from lightning_guard.observe.update_sample import UpdateSample
from lightning_guard.observe.update_sizes import UpdateSizes

_SHRUNK, _SMALL_NORM, _LARGE_SCALE = 100, 0.01, 256
_LONGEST_GAP = 1024


@dataclass(eq=False)
class OptimizerHistory:
    """The samples of one optimizer. It counts at most one update for a batch.

    Attributes:
        shrunk: In how many samples in a row the gradient had lost most of its size since backward,
            under a GradScaler. It is `None` once that has been traced.
        begun: The sample of this batch's update; `unread` is that of an earlier one.
    """

    gradients: GradientHistory
    movement: Movement
    updates: int = 0
    shrunk: int | None = 0
    begun: UpdateSample | None = None
    unread: UpdateSample | None = None

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.shrunk or self.gradients.due(self.updates)) or self.movement.is_in_doubt

    @property
    def samples_next(self) -> bool:
        return is_sampled(self.updates) and is_sampled(self.updates, is_in_doubt=self.is_in_doubt)

    def add(self, sample: UpdateSample) -> None:
        self.gradients.add(sample, self.updates)
        self.movement.add(sample)
        if self.shrunk is not None:
            is_tiny = sample.norm < _SMALL_NORM and (sample.scale or 0) >= _LARGE_SCALE
            self.shrunk = self.shrunk + 1 if is_tiny and sample.shrinkage > _SHRUNK else 0


class UpdateMonitor(BatchMonitor):
    """Observes `Movement`, and through its traces `MissingGradients` and `ShrunkGradient`.

    A sample is read one update after it was taken, so that no step waits for the device.
    """

    def __init__(
        self,
        runner: Runner,
        model: ParameterIndex,
        frozen: FrozenParts,
        compiled: CompiledCode,
        patience: int,
    ) -> None:
        super().__init__(runner)
        self._model, self._frozen, self._compiled = model, frozen, compiled
        self._patience, self._sizes = patience, UpdateSizes(self.host)
        self._histories: dict[Optimizer, OptimizerHistory] = {}
        self._stepped: list[OptimizerHistory] = []
        self._after_backward: PendingCopy | None = None
        self._trace: Monitor | None = None
        self._reruns, self._traced = Reruns(), set[str]()
        self._gap = self._next_trace = 0
        self._has_ended = self._lacks_early_trace = False

    @property
    def has_judged(self) -> bool:
        """Whether a fault that is there from the start would have been reported by now."""
        if self._has_ended and not self._lacks_early_trace:
            return self.counts.updates > EARLY_SAMPLES[-1]
        is_tracing = self.runner.has(self._trace)
        return has_outlasted(self._patience, self.counts.updates) and not is_tracing

    def learning(self) -> set[str]:
        """Name the parameters that get gradients."""
        return {name for each in self._histories.values() for name in each.gradients.learning}

    def resumed(self, batches: int, updates: int) -> None:
        for history in self._histories.values():
            history.updates += updates

    def training_started(self) -> None:
        self._model.before_first_step()

    def evaluation_started(self) -> None:
        super().evaluation_started()
        self._model.before_first_step()

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if is_sampled(self.counts.updates, is_in_doubt=False):
            self.during_batch.enter_context(self._compiled.noticing())

    def after_backward(self) -> None:
        host, histories = self.host, self._histories.values()
        is_due = not histories or any(each.samples_next for each in histories)
        if is_due and host.scaler is not None and not host.is_accumulating:
            self._after_backward = request_norms(host, gradients_of(self._model.everything()))

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        host, histories, model = self.host, self._histories, self._model
        if optimizer not in histories and optimizer in host.optimizers:
            self._frozen.sample_first_weights()
            for replaced in histories.keys() - host.optimizers:
                del histories[replaced]
            gradients = GradientHistory(host, optimizer, self._patience)
            movement = Movement(model, self._patience, RateSchedule.of(host, optimizer))
            histories[optimizer] = OptimizerHistory(gradients, movement)
        if (history := histories.get(optimizer)) is None or history in self._stepped:
            return
        self._stepped.append(history)
        if history.samples_next:
            named, norms = model.everything(), self._after_backward
            history.begun = UpdateSample(host, optimizer, named, history.updates, norms)
        else:
            history.gradients.test(history.updates)
        history.updates += 1

    def batch_ended(self, batch: Any) -> None:
        self.during_batch.close()
        stepped, self._stepped, self._after_backward = self._stepped, [], None
        for history in stepped:
            if (sample := self._read(history)) and not self.runner.has(self._trace):
                self._start_trace(history, sample)
            if history.begun:
                history.begun.close(self.host)
                history.unread, history.begun = history.begun, None
        if len(self._histories) == 1 == len(self.host.optimizers):
            [history] = self._histories.values()
            if not (history.unread or history.gradients.due(history.updates + ROUTINE_EVERY)):
                self.pause(updates_until_sample(history.updates, is_in_doubt=history.is_in_doubt))

    def epoch_ended(self) -> None:
        if self.host.epoch == 0:
            self._sizes.flush()

    def training_ended(self) -> None:
        self._has_ended = True
        patience = patience_at_the_end(self._patience, self.counts.updates)
        for history in self._histories.values():
            history.movement.patience = history.gradients.patience = patience
            if not self._read(history):
                self.runner.observe(history.movement)
            if missing := history.gradients.take_traced():
                self.runner.observe(missing)
        self._sizes.flush()

    def run_ended(self, error: BaseException | None) -> None:
        if error:
            self._sizes.flush()

    def _read(self, history: OptimizerHistory) -> UpdateSample | None:
        """Judge and return the sample whose numbers have arrived by now, if there is one."""
        sample, history.unread = history.unread, None
        if sample is not None:
            sample.read()
            history.add(sample)
            self._sizes.add(sample)
            history.movement.schedule = RateSchedule.of(self.host, history.gradients.optimizer)
            self.runner.observe(history.movement)
        return sample

    def _start_trace(self, history: OptimizerHistory, sample: UpdateSample) -> None:
        runner, gradients, is_compiled = self.runner, history.gradients, self._compiled.has_run
        if (history.shrunk or 0) > 1:
            shrunk = ShrunkGradient(self._model, sample, None, is_compiled)
            self._trace, history.shrunk = ClippingTrace(runner, gradients.optimizer, shrunk), None
            runner.add(self._trace)
        elif names := self._to_trace(gradients):
            have_learnt = set(names) if self.host.is_resumed else gradients.have_learnt
            undeclared = set(self._frozen.undeclared(names))
            found = MissingGradients(self._model, names, undeclared, have_learnt)
            found.is_alone = not self.learning()
            self._trace = GradientTrace(runner, gradients, found, self._reruns, is_compiled)
            runner.add(self._trace)

    def _to_trace(self, gradients: GradientHistory) -> list[str]:
        """Name the parameters to trace now. The same ones are traced ever less often."""
        is_compiled, now = self._compiled.has_run, self.counts.updates
        if gradients.tested_until == EARLY_SAMPLES[0]:  # for a run that ends before its patience
            self._lacks_early_trace |= is_compiled and bool(gradients.missing)
            return [] if is_compiled else gradients.missing_for(1)
        gradients.postpone(self._reruns.compiled & set(gradients.missing_for(self._patience)))
        names = gradients.missing_for(self._patience)
        if not names or (now < self._next_trace and self._traced.issuperset(names)):
            return []
        self._traced.update(names)
        self._gap = min(2 * self._gap + 1, _LONGEST_GAP)
        self._next_trace = now + self._gap
        return names
