"""Find what no test of a single step sees: a long stretch without a loss, and a metric of NaN."""

from torch import Tensor

from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.host import Host
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.engine.tensors.finite import is_inexact, non_finite
from lightning_guard.findings.render import listed

_LONG_STRETCH = 100
_LEAST_AT_THE_END = 10


class MissingLoss:
    """Counts the batches in a row that gave no loss, ran no backward pass and made no update.

    Attributes:
        stretch: That count. The caller resets it.
    """

    def __init__(self, host: Host) -> None:
        self.stretch = 0
        self._host, self._is_reported = host, False
        self._first_batch = max(host.total_batch_idx, 0)

    def diagnose(self, *, has_ended: bool) -> Diagnosis | None:
        host = self._host
        batches = host.total_batch_idx + 1 - self._first_batch
        # At the start it may be a warm-up, as when a replay buffer fills.
        is_long = self.stretch >= _LONG_STRETCH and self.stretch < batches - 1
        is_most = has_ended and self.stretch >= max(_LEAST_AT_THE_END, batches / 2)
        has_optimizer = any(group["params"] for o in host.optimizers for group in o.param_groups)
        if self._is_reported or not (has_optimizer and (is_long or is_most)):
            return None
        self._is_reported = True
        return Diagnosis(
            cause="no_loss",
            summary=f"The training step has given no loss for {self.stretch} batches in a row, so "
            "the model is not being trained.",
            hint="Look at the condition under which the step returns None, and check that every "
            "other path returns the loss.",
            evidence={"batches": self.stretch},
            position=host.position(host.batch_idx),
        )


_HINT = (
    "ModelCheckpoint and EarlyStopping cannot compare such a value, so a checkpoint that monitors "
    "it stops improving. Look for NaN in the predictions or the targets that the metric gets, and "
    "for a mean or a ratio over no samples."
)


class LoggedMetrics:
    """Covers what no step's test sees: torchmetrics objects, and the hooks at an epoch's end."""

    def __init__(self, host: Host, counts: FaultCounts) -> None:
        self._host, self._counts = host, counts
        self._known: set[str] = set()
        self._faults = counts.own.faults.total(), host.run.alarms_of("anomaly")

    def diagnose(self, *, has_overflowed: bool) -> Diagnosis | None:
        """Test the metrics once an epoch or an evaluation has ended. This syncs.

        Args:
            has_overflowed: A GradScaler has just skipped an update, whose norms may be logged.
        """
        host, logged = self._host, self._host.logged_metrics().items()
        tensors = {n: v for n, v in logged if isinstance(v, Tensor) and is_inexact(v)}
        bad = [name for name in non_finite(tensors, host.device) if name not in self._known]
        faults = self._faults
        self._faults = self._counts.own.faults.total(), host.run.alarms_of("anomaly")
        if not bad or has_overflowed:
            return None
        self._known.update(bad)
        if faults != self._faults:  # that finding has named the cause
            return None
        self._faults = faults[0], faults[1] + 1  # this one explains no later metric
        values = [f'"{name}" is {spell(tensors[name].sum().item())}' for name in bad]
        return Diagnosis(
            cause="nonfinite_metric",
            summary=f"The logged value {listed(values)}.",
            hint=_HINT,
            evidence={"metrics": bad},
            position=host.position(),
        )
