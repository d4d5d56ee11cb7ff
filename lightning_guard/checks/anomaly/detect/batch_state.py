"""One training batch, and what its tests have shown so far."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.climb import Climb
from lightning_guard.checks.anomaly.detect.step_scan import Scan
from lightning_guard.checks.anomaly.fault import NO_SYMPTOM, Fault, Spiked, Symptom
from lightning_guard.engine.batches.dataset_rows import Bookmark
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.findings.finding import Position


@dataclass
class BatchState:
    """Lives from the start of a batch to its end.

    Attributes:
        scan: The test that has followed its backward pass, in a user's loop.
        update: The optimizer and the test of its update, if the quick test could have made it.
        symptom: What awaits a diagnosis, on any rank; `own_symptom` is this rank's share.
        diagnosed: The fault behind the symptom, if that has waited for this batch's update.
        spiked: Likewise; `spike_fault` is its diagnosis.
        climb: Likewise, a loss that may have diverged.
        stand_in: A loss that teaches nothing, and so may hide a NaN; NaN if there was none.
        is_examined: That has been looked into.
        rows: Where the loaders were, if it is judged after they have gone on.
        is_applied: A manual step has tried to update the weights in spite of the symptom.
        is_bad: It counts towards `patience`.
    """

    position: Position
    record: StepRecord | None = None
    restore_metrics: Callable[[], None] | None = None
    evaluations: int = 0
    has_loss: bool = True
    has_backward: bool = False
    scan: Scan | None = None
    update: tuple[Optimizer, Scan] | None = None
    symptom: Symptom = NO_SYMPTOM
    own_symptom: Symptom = NO_SYMPTOM
    diagnosed: Fault | None = None
    spiked: Spiked | None = None
    spike_fault: Fault | None = None
    climb: Climb | None = None
    stand_in: float | None = None
    is_examined: bool = False
    scale: float | None = None
    rows: Bookmark | None = None
    is_applied: bool = False
    is_bad: bool = False
    is_dropped: bool = False

    @property
    def recorded(self) -> StepRecord:
        assert self.record is not None
        return self.record

    def clear(self) -> None:
        """Leave nothing that awaits a diagnosis."""
        self.symptom, self.own_symptom, self.spiked, self.climb = NO_SYMPTOM, NO_SYMPTOM, None, None
        self.diagnosed = None
