"""Test ordinary steps with one read and a few comparisons, in place of the whole monitor.

The limits are those that the monitor would apply, or lower. So a step that passes here would have
passed there, and its numbers can be entered later. Any other step is handed to the monitor.
"""

import math
from typing import Any, NamedTuple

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


class QuickLimits(NamedTuple):
    """The latest step that the monitor has tested, and what the next ones must keep to.

    Attributes:
        steps: After so many the monitor has other work to do, such as logging.
        is_light: Their starts need no full record, and the model has no buffers.
    """

    position: Position
    logger_step: int
    optimizer: Optimizer
    scan: Scan
    steps: float
    is_light: bool
    highest_loss: float
    highest_norm: float

    @classmethod
    def after(
        cls, batch: BatchState, state: TrainingState, recorder: Recorder, steps: float
    ) -> "QuickLimits | None":
        """Return limits for up to so many steps after an ordinary batch, if that is worth it."""
        assert batch.update is not None
        (optimizer, scan), host = batch.update, state.host
        history = state.histories.get(optimizer)
        if history is None or state.unapplied or len(host.optimizers) > 1:
            return None
        loss, loss_steps = state.spikes.lowest_limit("loss", host.objective)
        norm, norm_steps = state.spikes.lowest_limit("gradient norm", host.objective)
        steps = min(
            steps,
            loss_steps,
            norm_steps,
            history.idle_updates,
            state.weights.idle_updates(optimizer),
        )
        light_steps = recorder.light_steps() if steps >= 2 else 0
        if (steps := min(steps, math.inf if light_steps is None else light_steps)) < 2:
            return None
        highest = min(loss, history.curve.high_level), min(norm, HUGE_GRADIENT / 2)
        return cls(
            batch.position,
            host.logger_step,
            optimizer,
            scan,
            steps,
            light_steps is not None,
            *highest,
        )

    def scan_of(self, values: list[float]) -> Scan:
        (loss, *norms), scan = values, self.scan
        norm = math.hypot(*norms)
        return Scan(True, loss, norm, scan.names, norms, None, False, scan.parameters, [loss])


class QuickTest:
    """Stands in for the monitor where each batch is tested right before its update.

    Attributes:
        passed: The loss, the gradients' norms and the learning rate of each step that is over.
        start: The start of the open step, if there is one.
        last: The latest step that has passed and its batch, if they can be rerun.
        output: What that step has returned, if it has.
        values: Its loss and norms, if they have passed; `rate` is set if its update has too.
    """

    def __init__(
        self, monitor: Monitor, state: TrainingState, recorder: Recorder, limits: QuickLimits
    ) -> None:
        self._state = state
        self.limits, self.batch_moving = limits, monitor.batch_moving
        self.passed: list[tuple[list[float], Any]] = []
        self.start: LightStart | StepRecord | None = None
        self.last: tuple[Step, Any] | None = None
        self.output: tuple[Any] | None = None
        self.values: list[float] | None = None
        self.rate: tuple[Any] | None = None
        self.light_steps = 0
        self._monitor, self._recorder, self._host = monitor, recorder, monitor.host
        self._dispatcher, self._objective = monitor.runner.dispatcher, monitor.host.objective
        self._batch, self._is_light, self._device = (
            self._dispatcher.batches,
            limits.is_light,
            monitor.host.device,
        )
        self._offset = self._batch - (limits.position["batch_idx"] or 0)
        parameters, trained = limits.scan.parameters, set(limits.scan.names)
        self._trained = [parameters[name] for name in limits.scan.names]
        self._idle = [parameter for name, parameter in parameters.items() if name not in trained]
        self._size, self._dtype = len(parameters), norm_dtype(self._trained[0].dtype)
        state.spikes.expect(self._objective, self.passed)

    def enter_passed(self, metrics: AnomalyMetrics) -> None:
        """Enter the steps that have passed, as if the monitor had judged each."""
        limits, state, count = self.limits, self._state, len(self.passed)
        state.spikes.catch_up()
        history, step = state.histories[limits.optimizer], limits.position["global_step"] or 0
        for n, (values, rate) in enumerate(self.passed, 1):
            history.add_idle(step + n, values[0], rate)
            if metrics.is_active:
                metrics.add(limits.scan_of(values), limits.logger_step + n)
        self._recorder.count_light_steps(self.light_steps)
        state.weights.last_update = position = self.position(count - 1)
        if self.last is not None:
            state.ordinary[self._objective] = EarlierStep(position, *self.last)
        state.weights.updates += count
        state.scanner.note_sound_buffers(position)

    def position(self, steps: int) -> Position:
        """Return the position of the step that follows so many that have passed."""
        first: Any = self.limits.position
        return first | {key: first[key] + steps + 1 for key in _COUNTS}

    def record(self, start: LightStart | StepRecord, steps: int) -> StepRecord:
        if isinstance(start, StepRecord):
            return start
        return self._recorder.light.completed(start, self.position(steps))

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
            self.start = self._recorder.record(self.position(len(self.passed)), step, batch)
        else:
            self.light_steps += 1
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

    def _is_alike(self) -> bool:
        """Say whether the step that begins is of the same kind as those before."""
        return True

    def _hand_over(self) -> Monitor:
        self._dispatcher.resume(self._monitor)
        return self._monitor

    def _read(self) -> list[float] | None:
        """Return the loss and the gradients' norms, unless something about them is unusual."""
        limits = self.limits
        try:
            gradients: list[Any] = [parameter.grad for parameter in self._trained]
            scalars: list[Any] = [self._loss, *norms(gradients, self._dtype)]
            if not self._is_light:
                scalars += measure(self._state.scanner.buffers()).norms
            values = to_cpu(scalars, self._device)
        except Exception:  # such as a gradient that is missing this time
            return None
        loss, norm = values[0], math.hypot(*values[1 : len(gradients) + 1])
        is_usual = loss <= limits.highest_loss and loss and 0 < norm <= limits.highest_norm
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
        is_same = optimizer is self.limits.optimizer and size == self._size
        self.rate = (rate,) if is_same and self._norm * rates < HUGE_GRADIENT else None
        return self.rate is not None

    def _close(self) -> None:
        assert self.values is not None
        assert self.rate is not None
        self.passed.append((self.values, self.rate[0]))
        start = self.start
        assert start is not None
        self.last = None if getattr(start, "obstacle", None) else (start.step, start.batch)
        self.start = self.output = self.values = self.rate = self._loss = None


class QuickLoopTest(QuickTest):
    """Stands in where the test follows the backward pass, and the user's code comes after it."""

    def _is_alike(self) -> bool:
        expected = (self.limits.position["global_step"] or 0) + len(self.passed) + 1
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
