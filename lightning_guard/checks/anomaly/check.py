"""The anomaly check's causes and options."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, Literal, get_args

from lightning_guard.checks.anomaly.detect.silent_failures import LoggedMetrics
from lightning_guard.checks.anomaly.fault import Action
from lightning_guard.checks.anomaly.fault_counts import FaultCounts, in_order
from lightning_guard.checks.anomaly.monitor import AnomalyMonitor
from lightning_guard.checks.anomaly.policy import Policy
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.engine import options
from lightning_guard.engine.check import Check
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.rerun.recorder import Recorder
from lightning_guard.engine.runner import Runner

AnomalyCause = Literal[
    "bad_input",
    "bad_state",
    "empty_reduction",
    "overflow",
    "singular_gradient",
    "division_by_zero",
    "domain",
    "not_reproducible",
    "spike",
    "divergence",
    "nonfinite_metric",
    "no_loss",
    "exception",
    "unknown",
    "resolved",
    "not_checked",
]


class AnomalyOptions(Check):
    """Tests every step for NaN, Inf and spikes, and reruns a bad one to name its cause and line.

    A healthy step costs one fused pass over the gradients, one sync with the device and a copy
    of the batch and the buffers.

    Args:
        on_finding: What a NaN or Inf in training does. "raise" raises `GuardError` and "stop"
            ends the run cleanly, both before the update; "skip" drops the batch and goes on;
            "rollback" does so too, and goes back to an earlier state where that is not enough;
            "warn" only reports, and the update is applied.
        on_spike: The same for a finite loss or gradient norm far outside its recent range, and
            for divergence while the loss is finite.
        ignore: Causes that are neither reported nor acted on.
        patience: How many bad batches in a row may be skipped, by "skip" or by a GradScaler.
        max_rollbacks: How often one `fit` may go back to an earlier state.
        lr_backoff: What each rollback after divergence multiplies the learning rates by.
        rerun: Whether a bad step may run again. Without a rerun, findings have no line.
        max_snapshot_mb: The most memory to spend on copies for a rerun or a skip: of the batch,
            large buffers and, where a batch steps several optimizers, weights.
        max_bundles: How many replay bundles a run may save; 0 saves none. They hold training data.
        max_bundle_mb: A bundle that would be larger is not saved.
        timeout_seconds: With several ranks, the run ends if one rerun of a NaN takes longer.
    """

    check = "anomaly"
    causes = get_args(AnomalyCause)
    max_rollbacks, lr_backoff = 5, 0.5  # for a callback that was pickled without them

    def __init__(
        self,
        *,
        on_finding: Action = "raise",
        on_spike: Action = "warn",
        ignore: Sequence[AnomalyCause] = (),
        patience: int = 10,
        max_rollbacks: int = 5,
        lr_backoff: float = 0.5,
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
        self.max_rollbacks = options.at_least("max_rollbacks", max_rollbacks, 0, whole=True)
        self.lr_backoff = options.share("lr_backoff", lr_backoff)
        self.rerun = options.flag("rerun", rerun)
        self.max_snapshot_mb = options.at_least("max_snapshot_mb", max_snapshot_mb, 0)
        self.max_bundles = options.at_least("max_bundles", max_bundles, 0, whole=True)
        self.max_bundle_mb = options.at_least("max_bundle_mb", max_bundle_mb, 0)
        self.timeout_seconds = options.at_least("timeout_seconds", timeout_seconds, 1)

    def _reset(self) -> None:
        super()._reset()
        self._counts = FaultCounts()

    @property
    def skipped_batches(self) -> int:
        """How many batches were dropped."""
        return self._counts.skipped_batches

    @property
    def rollbacks(self) -> int:
        """How often the run went back to an earlier state."""
        return self._counts.rollbacks

    @property
    def dataset_indices(self) -> dict[str, list[int | str]]:
        """By phase, the dataset rows behind every fault so far, repeats included."""
        return in_order(self._counts.rows)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._counts.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._counts.load_state_dict(state_dict)

    def _monitors(self, runner: Runner) -> Iterator[Monitor]:
        policy = Policy(**{each.name: getattr(self, each.name) for each in fields(Policy)})
        recorder = Recorder(runner.host, budget_bytes=self.max_snapshot_mb * 1e6, rerun=self.rerun)
        monitor = AnomalyMonitor(runner, policy, FaultReporter(runner, self._counts), recorder)
        metrics = LoggedMetrics(runner, self._counts, monitor.is_in_bad_streak)
        yield from (monitor, metrics, *monitor.crashes.monitors)
