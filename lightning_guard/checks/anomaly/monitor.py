"""Pass a run's events to the detectors, and report what comes of them."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly import messages
from lightning_guard.checks.anomaly.detect.evaluation import EvaluationDetector
from lightning_guard.checks.anomaly.detect.fallback import Fallback
from lightning_guard.checks.anomaly.detect.logged_metrics import LoggedMetrics
from lightning_guard.checks.anomaly.detect.quick_test import QuickLoopTest, QuickTest, Usual
from lightning_guard.checks.anomaly.detect.step_scan import StepScanner
from lightning_guard.checks.anomaly.detect.training import TrainingDetector
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.explain.explainer import Explainer, Limits
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.fault_counts import FaultCounts, in_order
from lightning_guard.checks.anomaly.policy import ENDINGS, Action, Policy
from lightning_guard.checks.anomaly.recovery import Recovery, Rollbacks
from lightning_guard.checks.anomaly.response import Response
from lightning_guard.compat.devices import CPU
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import DropUpdate, Monitor, Reporter, contained
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.signals import HandlerRaised
from lightning_guard.engine.step import Step, loss_of
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError, disown
from lightning_guard.findings.finding import Finding

if TYPE_CHECKING:
    from lightning_guard.checks.anomaly.check import AnomalyCheck

_MOST_HELD = 1024
# Any other exception may be a step's answer to a bad value.
_NEVER_FROM_A_VALUE = (
    GuardError,
    torch.OutOfMemoryError,
    MemoryError,
    RecursionError,
    StopIteration,
)


class AnomalyMonitor(Monitor):
    """The ranks reduce once at each test of a training batch.

    When those tests fall is decided here, from the events alone, so that a rank on which the rest
    has failed still knows it. Its `Fallback` then acts on the same tests.
    """

    def __init__(self, reporter: Reporter, check: "AnomalyCheck", counts: FaultCounts) -> None:
        super().__init__(reporter)
        host, self._counts, self._safely = self.host, counts, reporter.safely
        counts.begin(host.outputs.run_id)
        on_spike, on_divergence = (
            None if check.ignores(cause) else check.on_spike for cause in ("spike", "divergence")
        )
        on_finding = cast(Action, check.on_finding)
        self._policy = Policy(on_finding, on_spike, on_divergence, check.patience, check.ignores)
        self._rollbacks = Rollbacks(
            self._policy.may_roll_back, check.max_rollbacks, check.lr_backoff
        )
        self.drops_updates = self._policy.drops_batches
        self._recorder = Recorder(host, budget_bytes=check.max_snapshot_mb * 1e6, rerun=check.rerun)
        self._rows = RowFinder(host)
        limits = Limits(
            check.max_bundles,
            check.max_bundle_mb * 1e6,
            check.timeout_seconds,
            on_finding in ENDINGS,
        )
        self._explainer = Explainer(reporter, self._rows, counts, limits, self._respond)
        self._evaluation = EvaluationDetector(host, self._recorder, self._explainer)
        self._scanner = StepScanner(host, self.ranks, self._recorder)
        self._logged_metrics = LoggedMetrics(host, counts)
        self._fallback = Fallback(reporter, self._policy)
        self._training: TrainingDetector | None = None
        self._recovery: Recovery
        self._cpu_batch: dict[str, Tensor] = {}
        self._reports = self._held = 0
        # A skip has to come before the next batch, and a read on one CPU costs nothing.
        is_costly = host.device != CPU or self.ranks.world_size > 1
        self._holds = is_costly and not (host.is_manual or self._policy.may_skip)
        self._has_stepped = self._is_untested = self._has_own_backward = False
        self._is_in_manual_step = self._has_tested_early = self._measures_early = False
        self._has_ended_an_epoch = self._has_judged = self._has_taken_over = False
        self._quick: QuickTest | None = None
        reporter.cleanup.callback(self._summarise, counts.own.faults.total())
        reporter.cleanup.callback(self._rows.close)
        if engine := host.parallelism.opaque_engine:
            self._note(messages.limited_by(engine))

    @property
    def has_judged(self) -> bool:
        return self._has_judged

    def loader_opened(self, loader: Any) -> None:
        self._rows.tap(loader)

    @contained
    def training_started(self) -> None:
        host, cleanup = self.host, self.reporter.cleanup
        self.ranks.any(False)  # the fallback needs all ranks, and one may have failed to start
        self.reporter.fallback = messages.FALLBACK
        self._measures_early = host.edits_gradients
        self._counts.own.is_resumed |= host.is_resumed
        weights = WeightScanner(self.reporter, self._policy, self._respond)
        response = Response(
            host, self._explainer, weights, self._counts, self._policy, self._respond
        )
        weights.reconsider = response.after_divergence
        self._recovery = Recovery(self.reporter, self._counts, self._rollbacks)
        training = TrainingDetector(host, self._recorder, self._scanner, response, self._recovery)
        cleanup.enter_context(host.checkpoints_guarded(training))
        self._training = training
        training.end_quick_test = partial(self.reporter.dispatcher.resume, self)
        if self._recovery.is_due(host.global_step):
            training.keep_state()

    @contained
    def batch_moving(self, batch: Any) -> None:
        # A custom batch may be moved in place, so its tensors are listed first.
        self._cpu_batch = tensor_leaves(batch)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        if self._has_taken_over:  # a batch that made no update, and ended unseen
            self.batch_ended(None)
        self._train(TrainingDetector.begin_batch)
        if batch is None and self.host.world_size > 1:  # the other ranks test theirs
            self.step_started(self.host.training_step(batch_idx), batch)

    def step_started(self, step: Step, batch: Any, record: StepRecord | None = None) -> None:
        if step.is_training:
            self._has_stepped = self._is_untested = True
            self._is_in_manual_step, self._has_tested_early = step.updates_itself, False
            self._train(TrainingDetector.before_step, step, batch, self._cpu_batch, record)
        else:
            self._evaluate(self._evaluation.before_step, step, batch, self._cpu_batch)

    def before_backward(self, loss: Tensor) -> None:
        if self._is_in_manual_step:
            self._is_untested = self._has_own_backward = True
            self._scanner.add_loss(loss)
            self._train(TrainingDetector.before_own_backward)

    def after_backward(self) -> None:
        if self._measures_early:
            self._train(TrainingDetector.before_edits)

    def gradients_exposed(self) -> None:
        self._has_tested_early, self._measures_early = True, False
        self._test(TrainingDetector.before_loops_code, can_drop=True)

    def value_logged(self, name: str, value: Any) -> None:
        self._evaluation.keep(messages.logged_name(name), value)

    @contained
    def step_raised(self, step: Step, error: BaseException) -> None:
        if isinstance(error, _NEVER_FROM_A_VALUE):
            return
        if step.is_training:
            if self.ranks.world_size == 1:  # a held batch may have spoilt the state
                self._catch_up()
            self._train(TrainingDetector.explain_exception, error)
        elif fault := self._evaluation.explain_exception(error):
            self._respond(fault, "warn", shared=False)

    def step_ended(self, step: Step, output: Any) -> None:
        if not step.is_training:
            return self._evaluate(self._judge_evaluation, output)
        loss, has_backward, self._has_own_backward = loss_of(output), self._has_own_backward, False
        self._is_in_manual_step = False
        if self._is_untested and not has_backward:
            self._scanner.add_loss(loss)
        if not step.updates_itself:
            self._train(TrainingDetector.after_step, loss)
        elif self._is_untested:
            self._test(TrainingDetector.after_own_updates, True)
        else:
            self._train(TrainingDetector.after_own_updates, False)
        return None

    def before_update(self, optimizer: Optimizer, is_final: bool) -> None:
        if not self._has_stepped:  # some hook makes this update on its own
            return
        if self._has_tested_early:
            self._train(TrainingDetector.before_update, optimizer, is_final)
        else:
            self._test(TrainingDetector.before_update, optimizer, is_final, can_drop=True)

    def gradients_final(self, optimizer: Optimizer) -> None:
        if self._has_stepped:
            self._test(TrainingDetector.after_clipping, optimizer, can_drop=True)

    def batch_ended(self, batch: Any) -> None:
        go_quickly = self._go_quickly if batch is not None else do_nothing
        self._has_taken_over = False
        if self._is_untested and self._holds:
            self._is_untested = False
            self._held += 1
            self._train(TrainingDetector.hold)
        elif self._is_untested and self.host.is_manual:  # a loop has left the backward pass out
            losses, self._scanner.losses = self._scanner.losses, []
            self._test(TrainingDetector.after_unused_step, losses)
        elif self._is_untested:
            self._test(TrainingDetector.after_accumulating)
        if self._has_stepped:
            self._has_stepped = False
            self._has_judged |= not self._held
            self._train(TrainingDetector.end_batch, go_quickly)
            if self._training and self._training.missing_loss.stretch:
                self._warn_of_missing_loss(False)
        if self._held == _MOST_HELD:
            self._catch_up()

    def resumed(self, batches: int, updates: int) -> None:
        """Catch up with the quick test, and take over the batch that it has open."""
        quick, self._quick = self._quick, None
        assert quick is not None
        self._train(TrainingDetector.enter_passed, quick)
        if quick.start is None:
            return
        record, self._has_taken_over = quick.record(quick.start, len(quick.passed)), True
        self._train(TrainingDetector.begin_batch, record.position)
        self.step_started(record.step, record.batch, record)
        if quick.output:
            self.step_ended(record.step, *quick.output)
        if quick.values:
            self._has_tested_early, self._is_untested = True, False
            self._train(TrainingDetector.enter_test, quick.usual.scan_of(quick.values))
        if quick.rate:
            self.before_update(quick.usual.optimizer, True)

    def evaluation_started(self) -> None:
        self._catch_up()
        self._begin_evaluation()

    @contained
    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._evaluation.begin_batch(batch_idx, loader_idx)

    @contained
    def evaluation_ended(self) -> None:
        self._recorder.forget()
        if not self.host.is_rehearsing:
            self._test_logged_metrics()
        self.ranks.raise_if_failed()

    @contained
    def epoch_started(self) -> None:
        self._test_logged_metrics()  # the module's hook at the end of an epoch comes after ours

    def epoch_ended(self) -> None:
        self._catch_up()
        self._end_epoch()

    def training_ended(self) -> None:
        self._catch_up()
        self._end_training()

    def run_ended(self, error: BaseException | None) -> None:
        if error is None:
            return
        if self.ranks.world_size == 1:
            with suppress(GuardError):  # the run has its exception
                self._catch_up()
            if self._training:
                self._safely(self._training.response.report_unapplied)
        elif self._held:  # the other ranks may be gone, so these batches stay untested
            self._has_judged = False

    def _go_quickly(self, usual: Usual) -> None:
        if not self._measures_early:
            kind = QuickLoopTest if self._has_tested_early else QuickTest
            self._quick = kind(self, self._recorder, usual)
            self._counts.spikes.expect(self.host.objective, self._quick.passed)
            self.pause(usual.steps, stand_in=self._quick)

    def _catch_up(self) -> None:
        if self._held:
            self._test(TrainingDetector.catch_up)
            self._has_judged = True

    @contained
    def _begin_evaluation(self) -> None:
        training = self._training
        if not self.host.evaluates_together:  # the others may not come
            self._recorder.forget()
            is_ruined = training is not None and training.is_known
        else:
            self._change_phase()
            is_ruined = training is not None and training.weights.is_ruined()
        self._evaluation.begin_loop(is_pointless=is_ruined)

    @contained
    def _end_epoch(self) -> None:
        self._change_phase()
        if self._training and not self._has_ended_an_epoch:
            self._has_ended_an_epoch = True
            self._training.metrics.flush()

    @contained
    def _end_training(self) -> None:
        if training := self._training:
            training.end()
            self._warn_of_missing_loss(True)
            self._test_logged_metrics()
            training.weights.scan()  # reports what no scan has seen yet
            training.metrics.flush()

    def _change_phase(self) -> None:
        self._recorder.forget()
        self._rows.release_replaced_loaders()
        if self._training is not None:
            self._training.pause()
            if self.ranks.world_size > 1 and self.host.saves_checkpoints:
                self._training.weights.scan()  # now, since no rank may wait for another to save

    def _train(self, work: Callable[..., None], *args: Any) -> None:
        self._safely(work, self._training, *args)

    def _evaluate(self, work: Callable[..., None], *args: Any) -> None:
        """A failure in an evaluation costs only the test of that batch."""
        with self.host.outputs.tolerating("could not test an evaluation step"):
            try:
                work(*args)
            except HandlerRaised as carrier:
                raise disown(carrier.error) from None

    def _test(self, work: Callable[..., None], *args: Any, can_drop: bool = False) -> None:
        """Run work in which the ranks reduce exactly once, whether or not it fails."""
        scanner, held = self._scanner, self._held
        self._is_untested, self._held, scanner.latest = False, 0, None
        self._safely(work, self._training, *args)
        if self.reporter.is_running or not self.reporter.fallback:
            return
        with self.host.outputs.tolerating("could not test a step"):
            if scanner.latest is None:
                scanner.read(None, None, [], held)
            if self._fallback.drops(scanner.latest or []) and can_drop:
                raise DropUpdate

    def _judge_evaluation(self, output: Any) -> None:
        self._has_judged |= self.host.first_phase != "train"
        if fault := self._evaluation.after_step(output):
            self._respond(fault, "warn", shared=False)

    @contained
    def _warn_of_missing_loss(self, has_ended: bool) -> None:
        if self._training and (
            finding := self._training.missing_loss.new_finding(has_ended=has_ended)
        ):
            self.reporter.react(self.reporter.report(finding, shared=False), "warn")

    def _test_logged_metrics(self) -> None:
        """Rank zero's values are the ones that decide about checkpoints."""
        if self.host.rank == 0:
            has_overflowed = bool(self._training and self._training.response.streak)
            with self.host.outputs.tolerating("could not test the logged metrics"):
                if finding := self._logged_metrics.new_finding(has_overflowed=has_overflowed):
                    self.reporter.react(self.reporter.report(finding, shared=False), "warn")

    def _respond(self, fault: Fault, action: Action, *, shared: bool = True) -> None:
        if fault.severity == "note":
            self._note(messages.describe(fault))
        elif not self.reporter.ignores(fault.cause):
            if fault.stage == "state" and self._training is not None:
                fault = self._training.with_history(fault)
            if action == "rollback":
                fault, action = self._recovery.roll_back(fault)
            if action == "raise" and self._training is not None:
                is_damaged = self._training.weights.is_damaged_here
                fault = self._recovery.with_checkpoint(fault, is_damaged)
            is_new = self._counts.enter(fault)
            if is_new or action in (*ENDINGS, "rollback"):
                if self._training is not None:
                    self._training.metrics.flush()
                self._reports += 1
                finding = self.reporter.report(messages.describe(fault), shared=shared)
                self.reporter.react(finding, action)
            elif self._counts.faults[fault.key]["time"] < self.host.outputs.began:
                self.reporter.note_repeat(fault.cause)

    def _note(self, note: Finding) -> None:
        said = ((other.run_id, other.summary) for other in self.reporter.check.findings)
        if (self.host.outputs.run_id, note.summary) not in said:
            self.reporter.report(note)

    def _summarise(self, faults_before: int) -> None:
        """Print what the reports have not said: the repeats, and all their rows."""
        own = self._counts.own
        faults = own.faults.total() - faults_before
        if self.host.rank == 0 and faults and (faults > self._reports or own.skipped_batches):
            terminal.say(*messages.summary_of(own, in_order(own.rows)))
