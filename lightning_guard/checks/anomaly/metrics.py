"""What the anomaly check sends to the loggers."""

import math

import torch
from torchmetrics import MaxMetric, MeanMetric

from lightning_guard.board.heat_map_writer import LayerHistory
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.fault_counts import FaultCounts
from lightning_guard.engine.host import Host

_LONGEST_WINDOW = 1000


class Metrics:
    """Statistics of the gradient norm between two logging steps, so that no spike falls between."""

    def __init__(self, host: Host, counts: FaultCounts) -> None:
        self._host, self._counts = host, counts
        self.is_active = host.has_loggers and host.rank == 0
        self._layers = LayerHistory(host.outputs) if host.outputs.has_board else None
        self._window: list[float] = []
        self._unclipped: list[float] = []
        self._has_logged = False
        # The values are reduced over ranks already, by the step's one collective.
        self._statistics = {
            "gradient_norm_mean": MeanMetric(nan_strategy="ignore", sync_on_compute=False),
            "gradient_norm_max": MaxMetric(nan_strategy="ignore", sync_on_compute=False),
        }

    def add(self, scan: Scan) -> None:
        if self.is_active:
            self._window.append(scan.gradient_norm)
            if scan.unclipped:
                self._unclipped.append(math.hypot(*scan.unclipped))
            if self._layers is not None:
                self._layers.add(self._host.logger_step, scan.names, scan.unclipped or scan.norms)

    def end_batch(self) -> None:
        is_due = not self._has_logged or len(self._window) >= _LONGEST_WINDOW
        if self._window and (is_due or self._host.is_logging_step):
            self._log()

    def flush(self) -> None:
        """Bring the loggers and the Guard tab up to date."""
        if self.is_active:
            self._log()
            if self._layers is not None:
                self._layers.write()
            repeats = {fault["time"]: fault["count"] for fault in self._counts.faults.values()}
            skipped = self._counts.own.skipped_batches
            self._host.outputs.record("anomaly", {"repeats": repeats, "skipped_batches": skipped})

    def _log(self) -> None:
        scalars: dict[str, float] = {
            "anomalous_batches": self._counts.total,
            "skipped_batches": self._counts.skipped_batches,
        }
        window = torch.tensor(self._window, dtype=torch.float32, device="cpu")
        if len(window := window[window.isfinite()]):
            for name, statistic in self._statistics.items():
                statistic.update(window)
                scalars[name] = float(statistic.compute())
                statistic.reset()
        if unclipped := list(filter(math.isfinite, self._unclipped)):
            scalars["unclipped_norm_max"] = max(unclipped)
        self._host.log({f"guard/anomaly/{name}": value for name, value in scalars.items()})
        self._window, self._unclipped, self._has_logged = [], [], True
