"""What the anomaly check sends to the loggers."""

from collections.abc import Sequence

import torch
from lightning.pytorch import Trainer
from torchmetrics import MaxMetric, MeanMetric

from lightning_guard.board.heat_map_writer import LayerHistory
from lightning_guard.checks.anomaly.fault_counts import Ledger
from lightning_guard.findings.outputs import Run
from lightning_guard.hosts.trainer.private import is_logging_step, logger_step

_LONGEST_WINDOW = 1000


class Scalars:
    """Statistics of the gradient norm between two logging steps, so that no spike falls between."""

    def __init__(self, trainer: Trainer, ledger: Ledger) -> None:
        self._trainer = trainer
        self._run = Run.of(trainer)
        self._ledger = ledger
        self._is_active = bool(trainer.loggers) and trainer.is_global_zero
        self._layers = LayerHistory(self._run) if self._run.has_board else None
        self._window: list[float] = []
        self._has_logged = False
        # The values are reduced over ranks already, by the step's one collective.
        self._statistics = {
            "gradient_norm_mean": MeanMetric(nan_strategy="ignore", sync_on_compute=False),
            "gradient_norm_max": MaxMetric(nan_strategy="ignore", sync_on_compute=False),
        }

    def add(self, norm: float, names: tuple[str, ...], norms: Sequence[float]) -> None:
        if self._is_active:
            self._window.append(norm)
            if self._layers is not None:
                self._layers.add(logger_step(self._trainer), names, norms)

    def end_batch(self) -> None:
        is_due = not self._has_logged or len(self._window) >= _LONGEST_WINDOW
        if self._window and (is_due or is_logging_step(self._trainer)):
            self._log()

    def flush(self) -> None:
        """Bring the loggers and the Guard tab up to date."""
        if self._is_active:
            self._log()
            if self._layers is not None:
                self._layers.write()
            repeats = {fault["time"]: fault["count"] for fault in self._ledger.faults.values()}
            skipped = self._ledger.skipped_batches
            self._run.record("anomaly", {"repeats": repeats, "skipped_batches": skipped})

    def _log(self) -> None:
        scalars: dict[str, float] = {
            "anomalous_batches": self._ledger.total,
            "skipped_batches": self._ledger.skipped_batches,
        }
        window = torch.tensor(self._window, dtype=torch.float32, device="cpu")
        if len(window := window[window.isfinite()]):
            for name, statistic in self._statistics.items():
                statistic.update(window)
                scalars[name] = float(statistic.compute())
                statistic.reset()
        self._run.scalars.add({f"guard/anomaly/{name}": value for name, value in scalars.items()})
        self._window, self._has_logged = [], True
