"""Test ordinary steps with one read and a few comparisons, in place of the whole monitor.

The limits are those that the monitor would apply, or lower. So a step that passes here would have
passed there, and its numbers can be entered later. Any other step is handed to the monitor.
"""

import math
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.batch_state import BatchState, TrainingState
from lightning_guard.checks.anomaly.detect.spikes import HUGE_GRADIENT
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.metrics import AnomalyMetrics
from lightning_guard.compat.tensors import norms
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.rerun.light_records import LightStart
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.step import Step, loss_of
from lightning_guard.engine.tensors.norms import measure, norm_dtype, to_cpu
from lightning_guard.findings.fields import Position

_COUNTS = ("batch_idx", "total_batch_idx", "global_step")


class QuickTest:
    """Stands in for the monitor where each batch is tested right before its update.

    Args:
        batch: The latest that the monitor has tested. The next ones must be like it.
        is_light: Their starts need no full record, and the model has no buffers.

    Attributes:
        passed: The loss, the gradients' norms and the learning rate of each step that is over.
        start: The start of the open step, if there is one.
        output: What that step has returned, if it has.
        values: Its loss and norms, if they have passed; `rate` is set if its update has too.
    """

    def __init__(
        self,
        monitor: Monitor,
        state: TrainingState,
        recorder: Recorder,
        batch: BatchState,
        is_light: bool,
    ) -> None:
        assert batch.update is not None
        self.optimizer, self._scan = batch.update
        self.batch_moving = monitor.batch_moving
        self.passed: list[tuple[list[float], Any]] = []
        self.start: LightStart | StepRecord | None = None
        self.output: tuple[Any] | None = None
        self.values: list[float] | None = None
        self.rate: tuple[Any] | None = None
        self._last: tuple[Step, Any] | None = None
        self._monitor, self._state, self._recorder = monitor, state, recorder
        self._host, self._dispatcher = state.host, monitor.runner.dispatcher
        self._device, self._objective = state.host.device, state.host.objective
        self._first, self._logger_step = batch.position, state.host.logger_step
        self._batch, self._is_light, self._light_steps = self._dispatcher.batches, is_light, 0
        self._offset = self._batch - (batch.position["batch_idx"] or 0)
        limit, self._history = state.spikes.limit, state.histories[self.optimizer]
        self._highest_loss = min(limit("loss", self._objective), self._history.curve.high_level)
        self._highest_norm = min(limit("gradient norm", self._objective), HUGE_GRADIENT / 2)
        parameters, trained = self._scan.parameters, set(self._scan.names)
        self._trained = [parameters[name] for name in self._scan.names]
        self._idle = [parameter for name, parameter in parameters.items() if name not in trained]
        self._size, self._dtype = len(parameters), norm_dtype(self._trained[0].dtype)
        state.spikes.expect(self._objective, self.passed)

    def enter_passed(self, metrics: AnomalyMetrics) -> None:
        """Enter the steps that have passed, as if the monitor had judged each."""
        state, count, step = self._state, len(self.passed), self._first["global_step"] or 0
        state.spikes.catch_up()
        for n, (values, rate) in enumerate(self.passed, 1):
            self._history.add_idle(step + n, values[0], rate)
            if metrics.is_active:
                metrics.add(self.scan_of(values), self._logger_step + n)
        self._recorder.count_light_steps(self._light_steps)
        state.weights.last_update = position = self._position(count)
        if self._last is not None:
            state.ordinary[self._objective] = EarlierStep(position, *self._last)
        state.weights.updates += count
        state.scanner.note_sound_buffers(position)

    def scan_of(self, values: list[float]) -> Scan:
        (loss, *norms), scan = values, self._scan
        norm = math.hypot(*norms)
        return Scan(True, loss, norm, scan.names, norms, None, False, scan.parameters, [loss])

    def open_record(self) -> StepRecord | None:
        if isinstance(self.start, LightStart):
            return self._recorder.light.completed(self.start, self._position(len(self.passed) + 1))
        return self.start

    def step_started(self, step: Step, batch: Any) -> None:
        dispatcher, is_open = self._dispatcher, self.start is not None
        is_next = dispatcher.batches == self._batch + 1 == dispatcher.batch_idx + self._offset
        if is_open or not (is_next and self._is_alike()) or step.name != "training_step":
            dispatcher.resume(self._monitor)
            if step.is_training and not (is_open and dispatcher.batches == self._batch):
                self._monitor.batch_started(batch, self._host.batch_idx)
            return self._monitor.step_started(step, batch)
        self._batch += 1
        if self._is_light:
            try:
                self.start = self._recorder.light.start(step, batch)
            except Exception:  # the full record deals with whatever this was
                self.start = None
        if self.start is None:
            self._is_light = False
            self.start = self._recorder.record(self._position(len(self.passed) + 1), step, batch)
        else:
            self._light_steps += 1
        return None

    def step_raised(self, step: Step, error: BaseException) -> None:
        self._hand_over().step_raised(step, error)

    def step_ended(self, step: Step, output: Any) -> None:
        self.output = (output,)
        self._loss = loss = output if type(output) is Tensor else loss_of(output)
        if type(loss) is not Tensor or loss.grad_fn is None or loss.ndim:
            self._hand_over()
        elif not self._is_light:
            self._monitor.runner.safely(self._recorder.after_training_step)
        elif isinstance(self.start, LightStart) and self.start.is_edited():
            self._hand_over()

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if self.start is None:
            return
        self.values = self._read()
        if self.values is None or not self._is_mild(optimizer):
            self.values = None
            self._hand_over().before_update(optimizer, is_final)
        else:
            self._close()

    def _position(self, steps: int) -> Position:
        """Return the position so many steps after the one that the monitor has tested."""
        first: Any = self._first
        return first | {key: first[key] + steps for key in _COUNTS}

    def _is_alike(self) -> bool:
        """Say whether the step that begins is of the same kind as those before."""
        return True

    def _hand_over(self) -> Monitor:
        self._dispatcher.resume(self._monitor)
        return self._monitor

    def _read(self) -> list[float] | None:
        """Return the loss and the gradients' norms, unless something about them is unusual."""
        try:
            gradients: list[Any] = [parameter.grad for parameter in self._trained]
            scalars: list[Any] = [self._loss, *norms(gradients, self._dtype)]
            if not self._is_light:
                scalars += measure(self._state.scanner.buffers()).norms
            values = to_cpu(scalars, self._device)
        except Exception:  # such as a gradient that is missing this time
            return None
        loss, norm = values[0], math.hypot(*values[1 : len(gradients) + 1])
        is_usual = loss <= self._highest_loss and loss and 0 < norm <= self._highest_norm
        if not (is_usual and math.isfinite(sum(values))):
            return None
        if self._idle and any(parameter.grad is not None for parameter in self._idle):
            return None
        self._norm = norm
        return values[: len(gradients) + 1]

    def _is_mild(self, optimizer: Optimizer) -> bool:
        """Say whether the update is of the same parameters, and too small to overflow."""
        size, rates, rate = 0, 1.0, None
        for group in reversed(optimizer.param_groups):
            size, rate = size + len(group["params"]), group.get("lr")
            rates += abs(rate) if isinstance(rate, (int, float)) else 0
        is_same = optimizer is self.optimizer and size == self._size
        self.rate = (rate,) if is_same and self._norm * rates < HUGE_GRADIENT else None
        return self.rate is not None

    def _close(self) -> None:
        assert self.values is not None
        assert self.rate is not None
        assert self.start is not None
        self.passed.append((self.values, self.rate[0]))
        can_rerun = not getattr(self.start, "obstacle", None)
        self._last = (self.start.step, self.start.batch) if can_rerun else None
        self.start = self.output = self.values = self.rate = self._loss = None


class QuickLoopTest(QuickTest):
    """Stands in where the test follows the backward pass, and the user's code comes after it."""

    def _is_alike(self) -> bool:
        expected = (self._first["global_step"] or 0) + len(self.passed) + 1
        return (self._host.objective, self._host.global_step) == (self._objective, expected)

    def gradients_exposed(self) -> None:
        self.values = self._read()
        if self.values is None:
            self._hand_over().gradients_exposed()

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if self.start is not None and not (self.values and self._is_mild(optimizer)):
            self._hand_over().before_update(optimizer, is_final)

    def gradients_final(self, optimizer: Optimizer) -> None:
        if self.start is not None and self._read() is None:
            self._hand_over().gradients_final(optimizer)

    def batch_ended(self, batch: Any) -> None:
        if self.rate is None:
            self._hand_over().batch_ended(batch)
        else:
            self._close()
