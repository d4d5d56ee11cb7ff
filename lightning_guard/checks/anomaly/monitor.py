"""Pass a run's events to the detectors, and report what comes of them."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.checks.anomaly import messages
from lightning_guard.checks.anomaly.detect.evaluation import EvaluationDetector
from lightning_guard.checks.anomaly.detect.training import TrainingDetector
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.explain.explainer import Explainer, Limits
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.fault_counts import FaultCounts, in_order
from lightning_guard.checks.anomaly.policy import Action, Policy
from lightning_guard.checks.anomaly.recovery import Recovery, Rollbacks
from lightning_guard.checks.anomaly.response import Response
from lightning_guard.compat.devices import CPU
from lightning_guard.engine.batches.dataset_rows import RowFinder
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import Monitor, Reporter, contained
from lightning_guard.engine.ranks import AllRanksKnow
from lightning_guard.engine.readback import announce_failure
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.step import Step
from lightning_guard.findings import terminal
from lightning_guard.findings.errors import GuardError
from lightning_guard.findings.finding import Finding

if TYPE_CHECKING:
    from lightning_guard.checks.anomaly.check import AnomalyCheck

_ENDINGS = ("raise", "stop")
_MOST_HELD = 1024
# Any other exception may be a step's answer to a bad value.
_NEVER_FROM_A_VALUE = (
    GuardError,
    torch.OutOfMemoryError,
    MemoryError,
    RecursionError,
    StopIteration,
)


class _NeverStarted:
    """Stands in for the training detector after an early failure.

    Events still come and look up its methods, which `Reporter.safely` then does not call.
    """

    def __getattr__(self, name: str) -> None:
        return None


class AnomalyMonitor(Monitor):
    """The ranks reduce once at each test of a training batch.

    When those tests fall is decided here, from the events alone, so that a rank on which the rest
    has failed still knows it.
    """

    def __init__(self, reporter: Reporter, check: "AnomalyCheck", counts: FaultCounts) -> None:
        super().__init__(reporter)
        host, self._counts, self._safely = self.host, counts, reporter.safely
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
            on_finding in _ENDINGS,
        )
        self._explainer = Explainer(reporter, self._rows, counts, limits, self._respond)
        self._evaluation = EvaluationDetector(host, self._recorder, self._explainer)
        self._training: Any = None  # a `TrainingDetector`, once all ranks train
        self._recovery: Recovery
        self._cpu_batch: dict[str, Tensor] = {}
        self._reports = self._held = 0
        # A skip has to come before the next batch, and a read on one CPU costs nothing.
        is_costly = host.device != CPU or self.ranks.world_size > 1
        is_manual = host.updates_in_step or host.is_users_loop
        self._holds = is_costly and not (is_manual or self._policy.may_skip)
        self._has_stepped = self._is_untested = self._owes_reduction = False
        self._has_ended_an_epoch = self._has_judged = False
        counts.begin(host.outputs.run_id)
        reporter.leave = self._leave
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
        self._counts.own.is_resumed |= host.is_resumed
        weights = WeightScanner(self.reporter, self._policy, self._respond)
        response = Response(
            host, self._explainer, weights, self._counts, self._policy, self._respond
        )
        weights.reconsider = response.after_divergence
        self._recovery = Recovery(self.reporter, self._counts, self._rollbacks)
        training = TrainingDetector(host, self._recorder, response, self._recovery)
        cleanup.enter_context(host.checkpoints_guarded(training))
        self.ranks.any(False)  # raises if some rank has not come this far
        self._training = training
        if self._recovery.is_due(host.global_step):
            training.keep_state()

    @contained
    def batch_moving(self, batch: Any) -> None:
        # A custom batch may be moved in place, so its tensors are listed first.
        self._cpu_batch = tensor_leaves(batch)

    def batch_started(self, batch: Any, batch_idx: int) -> None:
        self._safely(self._training.begin_batch)

    def step_started(self, step: Step, batch: Any) -> None:
        detector = self._evaluation
        if step.is_training:
            detector, self._has_stepped, self._is_untested = self._training, True, True
        self._safely(detector.before_step, step, batch, self._cpu_batch)

    def own_backward_started(self, loss: Tensor) -> None:
        self._is_untested |= self._has_stepped
        self._safely(self._training.before_own_backward, loss)

    def own_backward_ended(self) -> None:
        if self.host.is_users_loop:
            self._test(self._training.after_loops_backward)
        else:
            self._safely(self._training.after_own_backward)

    def value_logged(self, name: str, value: Any) -> None:
        self._evaluation.keep(messages.logged_name(name), value)

    @contained
    def step_raised(self, step: Step, error: BaseException) -> None:
        if isinstance(error, _NEVER_FROM_A_VALUE):
            return
        if step.is_training:
            if self.ranks.world_size == 1:  # a held batch may have spoilt the state
                self._catch_up()
            self._training.explain_exception(error)
        elif fault := self._evaluation.explain_exception(error):
            self._respond(fault, "warn", shared=False)

    def step_ended(self, step: Step, output: Any) -> None:
        if not step.is_training:
            self._safely(self._judge_evaluation, output)
        elif not step.updates_itself:
            self._safely(self._training.after_step, output)
        elif self._is_untested:
            self._test(self._training.after_own_updates, output, True)
        else:
            self._safely(self._training.after_own_updates, output, False)

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._has_stepped:  # some hook makes this update on its own
            return
        if self.host.is_users_loop and not self._is_untested:
            self._safely(self._training.before_update, optimizer)
        else:
            self._test(self._training.before_update, optimizer)

    def after_clipping(self, optimizer: Optimizer) -> None:
        if self._has_stepped:
            self._test(self._training.after_clipping, optimizer)

    def batch_ended(self, batch: Any) -> None:
        if self._is_untested and self._holds:
            self._is_untested = False
            self._held += 1
            self._safely(self._training.hold)
        elif self._is_untested and self.host.is_users_loop:
            self._test(self._training.after_unused_step)
        elif self._is_untested:
            self._test(self._training.after_accumulating)
        if self._has_stepped:
            self._has_stepped = False
            self._has_judged |= not self._held
            self._safely(self._training.end_batch)
        if self._held == _MOST_HELD:
            self._catch_up()

    def evaluation_started(self) -> None:
        self._catch_up()
        self._begin_evaluation()

    @contained
    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._evaluation.begin_batch(batch_idx, loader_idx)

    @contained
    def evaluation_ended(self) -> None:
        self._recorder.forget()
        self.ranks.raise_if_failed()

    def epoch_ended(self) -> None:
        self._catch_up()
        self._end_epoch()

    def training_ended(self) -> None:
        self._catch_up()
        self._end_training()

    def run_raised(self, error: BaseException) -> None:
        if self.ranks.world_size == 1:
            with suppress(GuardError):  # the run has its exception
                self._catch_up()
        elif self._held:  # the other ranks may be gone, so these batches stay untested
            self._has_judged = False

    def _catch_up(self) -> None:
        if self._held:
            self._test(self._training.catch_up)
            self._has_judged = True

    @contained
    def _begin_evaluation(self) -> None:
        training = self._training
        if self.host.is_users_loop and self.ranks.world_size > 1:  # the others may not come
            self._recorder.forget()
            is_ruined = training is not None and training.is_known
        else:
            self._change_phase()
            is_ruined = training is not None and training.weights.is_ruined()
        self._evaluation.begin_loop(is_pointless=is_ruined)

    @contained
    def _end_epoch(self) -> None:
        self._change_phase()
        if not self._has_ended_an_epoch:
            self._has_ended_an_epoch = True
            self._training.metrics.flush()

    @contained
    def _end_training(self) -> None:
        self._training.weights.scan()  # reports what no scan has seen yet
        self._training.metrics.flush()

    def _change_phase(self) -> None:
        self._recorder.forget()
        self._rows.release_replaced_loaders()
        if self._training is not None:
            self._training.pause()
            if self.ranks.world_size > 1 and self.host.saves_checkpoints:
                self._training.weights.scan()  # now, since no rank may wait for another to save

    def _test(self, work: Callable[..., None], *args: Any) -> None:
        """Run work in which the ranks reduce exactly once."""
        self._is_untested, reductions = False, self.ranks.reductions
        held, self._held = self._held, 0
        self._safely(work, *args)
        if self._owes_reduction and self.ranks.reductions == reductions:
            self._owes_reduction = False
            announce_failure(self.host.device, self.ranks, held)
            self.reporter.close()

    def _leave(self, error: BaseException) -> None:
        """After a failure, stay until the other ranks no longer wait for this one."""
        has_company = self._training is not None and self.ranks.world_size > 1
        self._owes_reduction = has_company and not isinstance(error, AllRanksKnow)
        if self._training is None:
            self._training = _NeverStarted()
        if not self._owes_reduction:
            self.reporter.close()

    def _judge_evaluation(self, output: Any) -> None:
        self._has_judged |= self.host.first_phase != "train"
        if fault := self._evaluation.after_step(output):
            self._respond(fault, "warn", shared=False)

    def _respond(self, fault: Fault, action: Action, *, shared: bool = True) -> None:
        if fault.severity == "note":
            self._note(messages.describe(fault))
        elif not self.reporter.ignores(fault.cause):
            if fault.stage == "state" and self._training is not None:
                fault = self._training.with_history(fault)
            if action == "rollback":
                fault, action = self._recovery.roll_back(fault)
            if action == "raise":
                is_damaged = self._training.weights.is_damaged_here
                fault = self._recovery.with_checkpoint(fault, is_damaged)
            is_new = self._counts.enter(fault)
            if is_new or action in (*_ENDINGS, "rollback"):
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
