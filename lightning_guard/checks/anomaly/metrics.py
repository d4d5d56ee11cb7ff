"""What the anomaly check sends to the loggers."""

import math

from lightning_guard.board.heat_map_tiles import GRADIENTS
from lightning_guard.board.loss_writer import LossChart
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.engine.host import Host
from lightning_guard.findings.fields import utc_now
from lightning_guard.observe.layer_map import layer_map

_FAILURE = "could not log the gradient norms"


class AnomalyMetrics:
    """Statistics of the gradient norm between two logging steps, so that no spike falls between."""

    def __init__(self, host: Host, counts: FaultCounts) -> None:
        self._host, self._counts = host, counts
        self.is_active = host.has_loggers and host.rank == 0
        self._layers = layer_map(host, GRADIENTS)
        self._losses, self._series = LossChart(host.outputs, host.global_step), 0
        self._began, self._resumed_at = utc_now(), host.global_step if host.is_resumed else None
        self._has_logged = False
        self._count, self._sum, self._max = 0, 0.0, 0.0
        self._unclipped_max: float | None = None

    def add(self, scan: Scan, step: int | None = None, series: int | None = None) -> None:
        """`series` tells the losses of several optimizers apart. By default it is the last one."""
        if not self.is_active:
            return
        if math.isfinite(norm := scan.gradient_norm):
            self._count, self._sum = self._count + 1, self._sum + norm
            self._max = max(self._max, norm)
        if scan.unclipped and math.isfinite(norm := math.hypot(*scan.unclipped)):
            self._unclipped_max = max(self._unclipped_max or 0.0, norm)
        if self._layers is not None:
            try:
                step = self._host.logger_step if step is None else step
                self._layers.add(step, scan.names, scan.unclipped or scan.norms)
                self._series = self._series if series is None else series
                if scan.losses:
                    self._losses.add(self._series, step, scan.losses[-1])
            except Exception as error:
                self._host.outputs.tolerate(_FAILURE, error)

    @property
    def idle_batches(self) -> float:
        """How many batches lie between the one that has just ended and the next logging step."""
        every = self._host.log_every
        return (-self._host.logger_step - 2) % every if self.is_active and every else math.inf

    def end_batch(self) -> None:
        host = self._host
        is_due = self.is_active and (not self._has_logged or host.is_logging_step)
        if is_due and not host.is_accumulating:
            self._log()
            self._count, self._sum, self._max, self._unclipped_max = 0, 0.0, 0.0, None
            if self._losses.is_due:
                self.draw()

    def flush(self) -> None:
        """Bring the loggers and the Guard tab up to date.

        The statistics go on, since the next logging step may replace them before they are sent.
        """
        if self.is_active:
            with self._host.outputs.tolerating(_FAILURE):
                self._log()
            self.draw()

    def draw(self) -> None:
        """Bring the Guard tab alone up to date."""
        if self._layers is None:
            return
        host, own = self._host, self._counts.own
        with host.outputs.tolerating(_FAILURE):
            self._layers.write()
            marks = {"skips": own.skips, "rollbacks": own.rollbacks}
            start = {"began": self._began, "resumed_at": self._resumed_at}
            self._losses.write(global_step=host.global_step, **start, **marks)
        repeats = {fault["time"]: fault["count"] for fault in self._counts.faults.values()}
        host.outputs.record("anomaly", {"repeats": repeats, "skipped_batches": own.skipped_batches})

    def _log(self) -> None:
        scalars: dict[str, float] = {
            "anomalous_batches": self._counts.total,
            "skipped_batches": self._counts.skipped_batches,
        }
        if self._count:
            scalars["gradient_norm_mean"] = self._sum / self._count
            scalars["gradient_norm_max"] = self._max
        if self._unclipped_max is not None:
            scalars["unclipped_norm_max"] = self._unclipped_max
        self._host.log({f"guard/anomaly/{name}": value for name, value in scalars.items()})
        self._has_logged = True
