"""The callback, which decides when to look at the gradient."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.checks.gradient.monitor import Schedule
from lightning_guard.checks.gradient.settings import Settings
from lightning_guard.checks.gradient.verdict import Verdict
from lightning_guard.engine.check import Check, contained
from lightning_guard.engine.options import at_least, one_of, some_of
from lightning_guard.findings.finding import GradientCause
from lightning_guard.findings.outputs import Position, Run, position_of

Policy = Literal["raise", "stop", "warn"]

_SMOOTHING = 0.9
_LEAST_SIGNAL = 1e-6


class GradientMeanCheck(Check):
    """Tests that the batch gradient is repeatable, finite and the mean of its samples' gradients.

    It reruns `training_step` on parts of the first batch, before that batch's own step, at a cost
    of about ten steps. The probes leave no trace: a step that they would leave one on is not
    checked. Later steps cost about two microseconds.

    Args:
        on_finding: What a failure does besides being reported: "warn", "stop" training after this
            batch, or "raise" a `GuardError`.
        ignore: Causes not to report, such as "sum_reduction" for a loss that is meant as a sum.
        batch_sizes: The sizes to test, instead of 1, 2, 4 and so on up to the loader's. Larger
            batches repeat the samples.
        every_n_steps: Repeat the check after this many optimizer steps, and log the gradient noise
            scale: the batch size beyond which more samples help little.
        split_batch: Takes a batch and a list of positions, which may repeat, and returns a batch
            of those samples. Only unusual batches need it.
        cpu_seconds: How long the comparison of an accelerator with the CPU may take. Zero
            switches the comparison off.
        max_seconds: How long one check may take in all, or `None` for no limit.
    """

    check = "gradient"

    def __init__(
        self,
        *,
        on_finding: Policy = "warn",
        ignore: Sequence[GradientCause] = (),
        batch_sizes: Sequence[int] | None = None,
        every_n_steps: int | None = None,
        split_batch: Callable[[Any, list[int]], Any] | None = None,
        cpu_seconds: float = 10.0,
        max_seconds: float | None = 60.0,
    ) -> None:
        super().__init__(
            on_finding=one_of("on_finding", on_finding, Policy),
            ignore=some_of("ignore", ignore, GradientCause),
        )
        settings = Settings.checked(batch_sizes, split_batch, cpu_seconds, max_seconds)
        self.batch_sizes, self.split_batch, self.cpu_seconds, _ = settings
        self.max_seconds = max_seconds
        if every_n_steps is not None:
            at_least("every_n_steps", every_n_steps, 1, whole=True)
        self.every_n_steps = every_n_steps

    def _reset(self) -> None:
        super()._reset()
        self._noise = NoiseEstimate(0.0, 0.0)
        self._schedule: Schedule | None = None
        self._alarms: set[tuple[object, ...]] = set()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise": list(self._noise)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._noise = NoiseEstimate(*state_dict["noise"])

    def _start(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        def publish(verdict: Verdict, position: Position | None = None) -> None:
            self._publish(trainer, verdict, position or position_of(trainer))

        settings = Settings.checked(
            self.batch_sizes, self.split_batch, self.cpu_seconds, self.max_seconds
        )
        self._alarms = set()
        self._schedule = Schedule(
            trainer,
            self._ranks,
            settings,
            self.every_n_steps,
            publish,
            lambda v: self._log(trainer, v),
        )
        cleanup.callback(setattr, self, "_schedule", None)
        cleanup.callback(self._schedule.close)

    @contained
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._schedule:
            self._schedule.epoch_started()

    @contained
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._schedule and self._schedule.is_awake:
            self._schedule.batch_started(batch, batch_idx)

    @contained
    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self._schedule and self._schedule.window:
            self._schedule.window.before_backward()

    @contained
    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._schedule and self._schedule.window:
            self._schedule.backward_ended(self._schedule.window)

    @contained
    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._schedule and self._schedule.is_distributed:
            self._schedule.about_to_step(optimizer)

    @contained
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._schedule:
            self._schedule.epoch_ended()

    @contained
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._schedule:
            self._schedule.release()

    def _publish(self, trainer: Trainer, verdict: Verdict, position: Position) -> None:
        """Report a verdict that every rank has. A fault is reported once in a fit."""
        if verdict.is_alarm:
            place = verdict.site.fields().values() if verdict.site else [verdict.module]
            if (key := (verdict.cause, *place)) in self._alarms:
                return
            self._alarms.add(key)
        self._react(trainer, self._report(trainer, verdict.finding(position), shared=True))

    def _log(self, trainer: Trainer, verdict: Verdict) -> None:
        scalars = {"checked": verdict.cause != "not_checked", "passed": verdict.passed}
        values = {name: float(value) for name, value in scalars.items()}
        for name, column in (("error_relative", "error"), ("spread_relative", "spread")):
            if measured := [row[column] for row in verdict.table if row[column] is not None]:
                values[name] = max(measured)
        if verdict.table:
            values["norm"] = verdict.table[-1]["gradient_norm"]
        if verdict.noise is not None and self.every_n_steps is not None:
            # One batch says little, and a ratio of noisy estimates is biased: smooth each first.
            pairs = zip(self._noise, verdict.noise, strict=True)
            variance, signal = self._noise = NoiseEstimate(*(_SMOOTHING * a + b for a, b in pairs))
            values["noise_scale_samples"] = variance / max(signal, _LEAST_SIGNAL * variance, 1e-300)
        finite = {f"guard/gradient/{k}": v for k, v in values.items() if math.isfinite(v)}
        Run.of(trainer).scalars.add(finite, urgent=self.every_n_steps is not None)
