"""Decide from a run's events when each step is tested, and pass them on to the detectors."""

import math
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.crashes import Crashes
from lightning_guard.checks.anomaly.detect.batch_state import TrainingState
from lightning_guard.checks.anomaly.detect.evaluation import EvaluationDetector
from lightning_guard.checks.anomaly.detect.fallback import Fallback
from lightning_guard.checks.anomaly.detect.quick_test import QuickLoopTest, QuickTest
from lightning_guard.checks.anomaly.detect.step_scan import StepScanner
from lightning_guard.checks.anomaly.detect.training import TrainingDetector
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.explain.between_steps import dated_back
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.policy import Policy
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.compat.devices import CPU
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.events import DropUpdate
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.step import Step, loss_of
from lightning_guard.findings.errors import GuardError, disown, is_a_device_assert

_MOST_HELD = 1024
# Any other exception may be a step's answer to a bad value.
_NEVER_FROM_A_VALUE = (
    GuardError,
    torch.OutOfMemoryError,
    MemoryError,
    RecursionError,
    StopIteration,
)


class _Progress(Enum):
    """How far the open training batch has come."""

    NO_STEP = auto()
    UNTESTED = auto()
    """It has a loss or gradients that no test has seen."""
    TESTED = auto()
    TESTED_AFTER_BACKWARD = auto()
    """Its update needs no further test."""


class AnomalyMonitor(Monitor):
    """Tests steps for NaN and Inf, with one all-reduce for each test of a training batch.

    The moments of those tests are chosen here, from the events alone. So a rank on which the rest
    of the check has failed still joins each all-reduce, and its `Fallback` acts on the result.
    """

    handles_failures = True

    def __init__(
        self, runner: Runner, policy: Policy, reporter: FaultReporter, recorder: Recorder
    ) -> None:
        super().__init__(runner)
        host, self._safely, self.drops_updates = self.host, runner.safely, policy.drops_batches
        self._policy, self._reporter, self._recorder = policy, reporter, recorder
        self._explainer = Explainer(runner, reporter, policy)
        self._evaluation = EvaluationDetector(host, recorder, self._explainer)
        self.crashes = Crashes(runner, self._explainer)
        self._scanner = StepScanner(host, self.ranks, recorder)
        self._fallback = Fallback(runner, policy)
        self._training: TrainingDetector | None = None
        self._quick: QuickTest | None = None
        self._is_in_manual_step = False
        self._cpu_batch: dict[str, Tensor] = {}
        self._progress, self._held, self._has_judged = _Progress.NO_STEP, 0, False
        # A skip has to come before the next batch, and a read on one CPU costs nothing.
        is_costly = host.device != CPU or self.ranks.world_size > 1
        self._holds = is_costly and not (host.is_manual or policy.may_skip)
        self._measures_before_edits = host.edits_gradients and not host.exposes_gradients
        runner.cleanup.callback(self._reporter.summarise)
        if engine := host.parallelism.opaque_engine:
            limit = "only the loss and the buffers are tested, and no step is rerun"
            hint = "To locate a fault, run the model under DDP or ModelParallelStrategy."
            self._reporter.note(Diagnosis("not_checked", f"Under {engine} {limit}.", hint))

    @property
    def has_judged(self) -> bool:
        return self._has_judged

    @property
    def is_known(self) -> bool:
        """Whether all ranks know that a checkpoint would hold NaN or Inf."""
        return self._training is not None and self._training.weights.is_known

    @property
    def _open_record(self) -> StepRecord | None:
        batch = self._training and self._training.state.batch
        return batch.record if batch else None

    def is_found_here(self) -> bool:
        """Say whether this rank finds NaN or Inf in what a checkpoint would hold."""
        self.runner.dispatcher.resume(self)
        return self._training is not None and self._training.is_damaged()

    def is_in_bad_streak(self) -> bool:
        return self._training is not None and self._training.state.streak > 0

    def loader_opened(self, loader: Any) -> None:
        self._explainer.rows.tap(loader)

    def training_started(self) -> None:
        self._safely(self._start_training)

    def batch_moving(self, batch: Any) -> None:
        self._safely(self._list_tensors, batch)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if self._progress is not _Progress.NO_STEP:  # it made no update, and ended in a pause
            self.batch_ended(None)
        self.crashes.forget()
        self._train(TrainingDetector.begin_batch)
        if batch is None and self.host.world_size > 1:  # the other ranks will test their batches
            self.step_started(self.host.training_step(batch_idx), batch)

    def step_started(self, step: Step, batch: Any, record: StepRecord | None = None) -> None:
        if step.is_training:
            self._progress, self._is_in_manual_step = _Progress.UNTESTED, step.updates_itself
            self._train(TrainingDetector.before_step, step, batch, self._cpu_batch, record)
        else:
            self._evaluate(self._evaluation.before_step, step, batch, self._cpu_batch)

    def before_backward(self, loss: Tensor) -> None:
        if self._is_in_manual_step:
            self._progress = _Progress.UNTESTED
            self._scanner.add_loss(loss)
            self._train(TrainingDetector.before_own_backward)

    def after_backward(self) -> None:
        if self._measures_before_edits:
            self._train(TrainingDetector.before_edits)

    def gradients_exposed(self) -> None:
        self._progress = _Progress.TESTED_AFTER_BACKWARD
        self._test(TrainingDetector.before_loops_code, can_drop=True)

    def value_logged(self, name: str, value: Any) -> None:
        self._evaluation.keep(name, value)

    def step_raised(self, step: Step, error: BaseException) -> None:
        record = self._open_record if step.is_training else self._evaluation.running
        alarms = self._reporter.counts.own.faults.total()
        if isinstance(error, _NEVER_FROM_A_VALUE) or is_a_device_assert(error):
            pass
        elif not step.is_training:
            self._safely(lambda: self._warn(self._evaluation.explain_exception(error)))
        elif self.runner.is_running:
            if self.ranks.world_size == 1:  # a held batch may have spoilt the state
                self._catch_up()
            self._train(TrainingDetector.explain_exception, error)
        is_explained = self._reporter.counts.own.faults.total() > alarms
        self.crashes.note(error, None if is_explained else record)

    def step_ended(self, step: Step, output: Any) -> None:
        if not step.is_training:
            self._has_judged |= self.host.first_phase != "train"
            return self._evaluate(lambda: self._warn(self._evaluation.after_step(output)))
        loss, self._is_in_manual_step = loss_of(output), False
        is_untested = self._progress is _Progress.UNTESTED
        if is_untested and not (step.updates_itself and self._scanner.losses):
            self._scanner.add_loss(loss)
        if not step.updates_itself:
            self._train(TrainingDetector.after_step, loss)
        else:
            run = self._test if is_untested else self._train
            run(TrainingDetector.after_own_updates, is_untested)
        return None

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if self._progress is _Progress.TESTED_AFTER_BACKWARD:
            self._train(TrainingDetector.before_update, optimizer, is_final)
        elif self._progress is not _Progress.NO_STEP:  # a hook may make an update of its own
            self._test(TrainingDetector.before_update, optimizer, is_final, can_drop=True)

    def gradients_final(self, optimizer: Optimizer) -> None:
        if self._progress is not _Progress.NO_STEP:
            self._test(TrainingDetector.after_clipping, optimizer, can_drop=True)

    def batch_ended(self, batch: Any) -> None:
        progress, self._progress = self._progress, _Progress.NO_STEP
        if progress is _Progress.UNTESTED and self._holds:
            self._held += 1
            self._train(TrainingDetector.hold)
        elif progress is _Progress.UNTESTED and self.host.is_manual:  # a loop ran no backward pass
            losses, self._scanner.losses = self._scanner.losses, []
            self._test(TrainingDetector.after_unused_step, losses)
        elif progress is _Progress.UNTESTED:
            self._test(TrainingDetector.after_accumulating)
        if progress is not _Progress.NO_STEP:
            self._has_judged |= not self._held
            self._train(self._end_batch, batch is not None)
        if self._held == _MOST_HELD:
            self._catch_up()

    def resumed(self, batches: int, updates: int) -> None:
        """Catch up with the quick test, and take over the batch that it has open."""
        quick, self._quick = self._quick, None
        assert quick is not None
        self._train(lambda training: quick.enter_passed(training.metrics))
        if (record := quick.open_record()) is None:
            return
        self._train(TrainingDetector.begin_batch, record.position)
        self.step_started(record.step, record.batch, record)
        if quick.output:
            self.step_ended(record.step, *quick.output)
        if quick.values:
            self._progress = _Progress.TESTED_AFTER_BACKWARD
            self._train(TrainingDetector.enter_test, quick.scan_of(quick.values))
        if quick.rate:
            self.before_update(quick.optimizer, True)

    def evaluation_started(self) -> None:
        self._catch_up()
        self._safely(self._begin_evaluation)

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._safely(self._evaluation.begin_batch, batch_idx, loader_idx)

    def evaluation_ended(self) -> None:
        self._safely(self._recorder.forget)
        self._safely(self.ranks.raise_if_failed)

    def epoch_ended(self) -> None:
        self._catch_up()
        self._safely(self._change_phase)
        if self._training and self.counts.batches <= self.host.batch_idx + 1:  # the first epoch
            self._safely(self._training.metrics.flush)

    def training_ended(self) -> None:
        self._catch_up()
        self._train(TrainingDetector.end)

    def run_ended(self, error: BaseException | None) -> None:
        if error is None:
            return
        with self.host.outputs.tolerating("could not explain an exception"):
            self.crashes.report(error, self._open_record)
        if self.ranks.world_size == 1:
            with suppress(GuardError):  # the run has its exception
                self._catch_up()
            if self._training:
                self._safely(self._training.response.report_unapplied)
        elif self._held:  # the other ranks may be gone, so these stay untested
            self._has_judged = False
        if self._training:
            self._training.metrics.draw()

    def _start_training(self) -> None:
        host, runner, counts = self.host, self.runner, self._reporter.counts
        self.ranks.any(False)  # the fallback needs all ranks, and one may have failed to start
        runner.fallback = "from now on only tests the loss and the gradients"
        counts.own.is_resumed |= host.is_resumed
        weights, reporter = WeightScanner(runner), self._reporter
        state = TrainingState(host, self._policy, reporter, self._scanner, weights, counts.spikes)
        self._training = TrainingDetector(runner, state, self._recorder, self._explainer)
        runner.cleanup.enter_context(host.checkpoints_guarded(self))
        self._training.begin()

    def _list_tensors(self, batch: Any) -> None:
        self._cpu_batch = tensor_leaves(batch)  # now, since a custom batch may be moved in place

    def _end_batch(self, training: TrainingDetector, may_pause: bool) -> None:
        batch, idle_steps = training.state.batch, training.end_batch()
        if batch and idle_steps > 1 and may_pause and not self._measures_before_edits:
            light_steps = self._recorder.light_steps()
            if (steps := min(idle_steps, math.inf if light_steps is None else light_steps)) > 1:
                kind = QuickLoopTest if self.host.exposes_gradients else QuickTest
                is_light = light_steps is not None
                self._quick = kind(self, training.state, self._recorder, batch, is_light)
                self.pause(steps, stand_in=self._quick)

    def _catch_up(self) -> None:
        if self._held:
            self._test(TrainingDetector.catch_up)
            self._has_judged = True

    def _begin_evaluation(self) -> None:
        if self.host.evaluates_together:
            self._change_phase()
            is_ruined = self._training is not None and self._training.weights.is_ruined()
        else:  # the other ranks may not evaluate
            self._recorder.forget()
            is_ruined = self.is_known
        self._evaluation.begin_loop(is_pointless=is_ruined)

    def _change_phase(self) -> None:
        self._recorder.forget()
        self._explainer.rows.release_replaced_loaders()
        if self._training is not None:
            self._training.pause()

    def _train(self, work: Callable[..., None], *args: Any) -> None:
        self._safely(work, self._training, *args)

    def _evaluate(self, work: Callable[..., None], *args: Any) -> None:
        """Run work on an evaluation step. If it fails, only that batch goes untested."""
        with self.host.outputs.tolerating("could not test an evaluation step"):
            try:
                work(*args)
            except HandlerRaised as carrier:
                raise disown(carrier.error) from None

    def _test(self, work: Callable[..., None], *args: Any, can_drop: bool = False) -> None:
        """Run work in which the ranks reduce exactly once, whether or not it fails."""
        scanner, held = self._scanner, self._held
        self._held, scanner.latest = 0, None
        if self._progress is _Progress.UNTESTED:
            self._progress = _Progress.TESTED
        self._train(work, *args)
        if self.runner.is_running or not self.runner.fallback:
            return
        with self.host.outputs.tolerating("could not test a step"):
            if scanner.latest is None:
                scanner.read(None, None, [], held)
            if self._fallback.drops(scanner.latest or []) and can_drop:
                raise DropUpdate

    def _warn(self, fault: Fault | None) -> None:
        """Report a fault of an evaluation step, which each rank finds by itself."""
        if fault is not None:
            fault = dated_back(fault, self._scanner.sound_at, self.host)
            self._reporter.report(fault, shared=False)
