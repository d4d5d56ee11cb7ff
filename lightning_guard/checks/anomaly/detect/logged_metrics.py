"""Find a logged metric that is NaN or Inf, wherever it was computed."""

from torch import Tensor

from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.engine.host import Host
from lightning_guard.engine.tensors.describe import spell
from lightning_guard.engine.tensors.finite import is_inexact, non_finite
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import listed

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

    def new_finding(self, *, has_overflowed: bool) -> Finding | None:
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
        return Finding(
            check="anomaly",
            severity="warning",
            cause="nonfinite_metric",
            summary=f"The logged value {listed(values)}.",
            hint=_HINT,
            evidence={"metrics": bad},
            **host.position(),
        )
