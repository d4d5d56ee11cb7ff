"""The callback that finds where a NaN came from."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_guard.checks.anomaly.explain.explainer import Limits
from lightning_guard.checks.anomaly.fault_counts import Ledger
from lightning_guard.checks.anomaly.messages import limited_by
from lightning_guard.checks.anomaly.monitor import Watch
from lightning_guard.checks.anomaly.policy import Action, Policy
from lightning_guard.engine import options
from lightning_guard.engine.check import Check, contained
from lightning_guard.engine.ranks import AllRanksKnow
from lightning_guard.findings import terminal
from lightning_guard.findings.finding import AnomalyCause, Finding
from lightning_guard.hosts.trainer.host import opaque_engine


class AnomalyLocator(Check):
    """Tests every step for NaN, Inf and spikes, and reruns a bad one to name its cause and line.

    A healthy step costs one fused pass over the gradients, one host-device sync and a copy of the
    batch and the buffers.

    Args:
        on_finding: What a NaN or Inf in training does. "raise" raises `GuardError` and "stop"
            ends the run cleanly, both before the update; "skip" drops the batch and goes on;
            "warn" only reports, and the update is applied.
        on_spike: The same for a finite loss or gradient norm far outside its recent range.
        ignore: Causes that are neither reported nor acted on.
        patience: How many bad batches in a row may be skipped, by "skip" or by a GradScaler.
        rerun: Whether a bad step may run again. A step that has gone NaN may repeat its effects
            outside the process, such as writing a file. Without a rerun, findings have no line.
        max_snapshot_mb: The most memory to spend on copies for a rerun or a skip: of the batch,
            large buffers and, where a batch steps several optimizers, weights.
        max_bundles: How many replay bundles a run may save; 0 saves none. They hold training data.
        max_bundle_mb: A bundle that would be larger is not saved.
        timeout_seconds: With several ranks, the run ends if one rerun of a NaN takes longer.
    """

    check = "anomaly"

    def __init__(
        self,
        *,
        on_finding: Action = "raise",
        on_spike: Action = "warn",
        ignore: Sequence[AnomalyCause] = (),
        patience: int = 10,
        rerun: bool = True,
        max_snapshot_mb: float = 1000.0,
        max_bundles: int = 3,
        max_bundle_mb: float = 1000.0,
        timeout_seconds: float = 600.0,
    ) -> None:
        super().__init__(
            on_finding=options.one_of("on_finding", on_finding, Action),
            ignore=options.some_of("ignore", ignore, AnomalyCause),
        )
        self.on_spike = options.one_of("on_spike", on_spike, Action)
        self.patience = options.at_least("patience", patience, 1, whole=True)
        self.rerun = options.flag("rerun", rerun)
        self.max_snapshot_mb = options.at_least("max_snapshot_mb", max_snapshot_mb, 0)
        self.max_bundles = options.at_least("max_bundles", max_bundles, 0, whole=True)
        self.max_bundle_mb = options.at_least("max_bundle_mb", max_bundle_mb, 0)
        self.timeout_seconds = options.at_least("timeout_seconds", timeout_seconds, 1)

    def _reset(self) -> None:
        super()._reset()
        self._ledger = Ledger()
        self._active: Watch | None = None

    @property
    def _watch(self) -> Watch:
        assert self._active is not None
        return self._active

    @property
    def skipped_batches(self) -> int:
        """How many batches were dropped."""
        return self._ledger.skipped_batches

    @property
    def dataset_indices(self) -> dict[str, list[int | str]]:
        """By phase, the dataset rows behind every fault so far, repeats included."""
        return self._ledger.sorted_rows()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._ledger.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._ledger.load_state_dict(state_dict)

    @contained
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.begin_training()

    # The watch contains these three itself: it must see them even after a failure.
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._active:
            self._active.begin_batch()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._active:
            self._active.before_update(optimizer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._active:
            self._active.end_batch()

    @contained
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.end_epoch()

    @contained
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.end_training()

    @contained
    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.begin_evaluation()

    @contained
    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._watch.evaluation.begin_batch(batch_idx, dataloader_idx)

    @contained
    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.end_evaluation()

    on_test_start = on_predict_start = on_validation_start
    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if self._running:
            self._watch.leave_checkpoints_guarded()
        super().on_exception(trainer, pl_module, exception)

    def _start(self, trainer: Trainer, pl_module: LightningModule, cleanup: ExitStack) -> None:
        if engine := opaque_engine(trainer):
            self._respond(trainer, limited_by(engine), "warn")
        self._active = Watch(
            trainer,
            pl_module,
            self._ranks,
            self._ledger,
            Policy(cast(Action, self.on_finding), self.on_spike, self.patience, self.ignore),
            Limits(
                rerun=self.rerun,
                max_snapshot_bytes=self.max_snapshot_mb * 1e6,
                max_bundles=self.max_bundles,
                max_bundle_bytes=self.max_bundle_mb * 1e6,
                timeout_seconds=self.timeout_seconds,
                ignore=self.ignore,
            ),
            respond=partial(self._respond, trainer),
            safely=partial(self._safely, trainer),
        )
        cleanup.callback(setattr, self, "_active", None)
        cleanup.callback(self._summarise, trainer, self._ledger.total, len(self._findings))
        cleanup.enter_context(self._watch.installed())

    def _leave(self, error: BaseException) -> None:
        if self._active is None or isinstance(error, AllRanksKnow):
            self._finish()
        else:
            self._active.leave_with_the_others(self._finish)

    def _respond(
        self, trainer: Trainer, finding: Finding, action: Action, *, shared: bool = True
    ) -> None:
        if finding.cause in self.ignore:
            return
        if finding.severity == "note":
            is_new = all(other.summary != finding.summary for other in self._findings)
        else:
            is_new = self._ledger.enter(finding)
        if is_new or action in ("raise", "stop"):
            if self._active:
                self._active.flush()
            self._react(trainer, self._report(trainer, finding, shared=shared), action)

    @contained
    def _safely(self, trainer: Trainer, work: Callable[..., None], *args: Any) -> None:
        work(*args)

    def _summarise(self, trainer: Trainer, faults_before: int, findings_before: int) -> None:
        """Print what the reports have not said: the repeats, and all their rows."""
        faults, reports = self._ledger.total - faults_before, len(self._findings) - findings_before
        if trainer.is_global_zero and faults and (faults > reports or self.skipped_batches):
            terminal.say(*self._ledger.summary())
