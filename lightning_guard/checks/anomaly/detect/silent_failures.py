"""Find what no test of a single step sees: a long stretch without a loss, and a metric of NaN."""

from collections.abc import Callable

from torch import Tensor

from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.engine.tensors.finite import is_inexact, non_finite
from lightning_guard.findings.render import listed

_LONG_STRETCH = 100
_LEAST_AT_THE_END = 10


class MissingLoss:
    """Counts the batches in a row that gave no loss, ran no backward pass and made no update."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._is_reported = runner, False
        self._stretch = self._losses = 0
        self._first_batch = max(runner.host.total_batch_idx, 0)

    def count(self, has_loss: bool) -> None:
        self._stretch, self._losses = 0 if has_loss else self._stretch + 1, self._losses + has_loss
        if self._stretch:
            self.judge(has_ended=False)

    def judge(self, *, has_ended: bool) -> None:
        host = self._runner.host
        batches = host.total_batch_idx + 1 - self._first_batch
        # At the start it may be a warm-up, as when a replay buffer fills.
        is_long = self._stretch >= _LONG_STRETCH and self._losses > 1
        is_most = has_ended and self._stretch >= max(_LEAST_AT_THE_END, batches / 2)
        has_optimizer = any(group["params"] for o in host.optimizers for group in o.param_groups)
        if has_optimizer and (is_long or is_most) and not self._is_reported:
            self._is_reported = True
            diagnosis = Diagnosis(
                "no_loss",
                f"The training step has given no loss for {self._stretch} batches in a row, so the "
                "model is not being trained.",
                "Look at the condition under which the step returns None, and check that every "
                "other path returns the loss.",
                evidence={"batches": self._stretch},
                position=host.position(host.batch_idx),
            )
            self._runner.react(self._runner.report(diagnosis, shared=False), "warn")


class LoggedMetrics(Monitor):
    """Covers what no step's test sees: torchmetrics objects, and the hooks at an epoch's end.

    Args:
        has_overflowed: Says whether a GradScaler has just skipped an update, whose norms may have
            been logged.
    """

    def __init__(
        self, runner: Runner, counts: FaultCounts, has_overflowed: Callable[[], bool]
    ) -> None:
        super().__init__(runner)
        self._faults, self._has_overflowed = counts, has_overflowed
        self._known: set[str] = set()
        self._alarms = self._count_alarms()

    def evaluation_ended(self) -> None:
        if not self.host.is_rehearsing:
            self._test()

    def epoch_started(self) -> None:
        self._test()  # the module's hook at the end of an epoch comes after ours

    def training_ended(self) -> None:
        self._test()

    def _count_alarms(self) -> tuple[int, int]:
        return self._faults.own.faults.total(), self.host.run.alarms_of("anomaly")

    def _test(self) -> None:
        if self.host.rank:  # rank zero's values are the ones that decide about checkpoints
            return
        with self.host.outputs.tolerating("could not test the logged metrics"):
            logged = self.host.logged_metrics().items()
            tensors = {n: v for n, v in logged if isinstance(v, Tensor) and is_inexact(v)}
            bad = [n for n in non_finite(tensors, self.host.device) if n not in self._known]
            if bad and not self._has_overflowed():
                self._known.update(bad)
                if self._alarms == self._count_alarms():  # or another finding has named the cause
                    self._report({name: tensors[name] for name in bad})
            self._alarms = self._count_alarms()

    def _report(self, metrics: dict[str, Tensor]) -> None:
        values = [f'"{name}" is {spell(value.sum().item())}' for name, value in metrics.items()]
        diagnosis = Diagnosis(
            "nonfinite_metric",
            f"The logged value {listed(values)}.",
            "ModelCheckpoint and EarlyStopping cannot compare such a value, so a checkpoint that "
            "monitors it stops improving. Look for NaN in the predictions or the targets that the "
            "metric gets, and for a mean or a ratio over no samples.",
            evidence={"metrics": list(metrics)},
            position=self.host.position(),
        )
        self.runner.react(self.runner.report(diagnosis, shared=False), "warn")
