"""What the anomaly check knows of the open training batch, and of those before it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch.optim import Optimizer

from lightning_guard.checks.anomaly.detect.loss_history import LossHistory
from lightning_guard.checks.anomaly.detect.spikes import Spike, SpikeDetector
from lightning_guard.checks.anomaly.detect.step_scan import Scan, StepScanner
from lightning_guard.checks.anomaly.detect.weight_scan import WeightScanner
from lightning_guard.checks.anomaly.fault import NO_SYMPTOM, Fault, Symptom
from lightning_guard.checks.anomaly.policy import Policy
from lightning_guard.checks.anomaly.reporter import FaultReporter
from lightning_guard.engine.batches.dataset_rows import Bookmark
from lightning_guard.engine.host import Host
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.findings.fields import Position


@dataclass
class BatchState:
    """What the tests have shown of one training batch so far.

    Attributes:
        scan: The test that has followed its backward pass, in a user's loop.
        update: The optimizer and the test of its update, if the quick test could have made it.
        symptom: What awaits a diagnosis, on any rank; `own_symptom` is this rank's share.
        diagnosed: The fault behind the symptom, if that has waited for this batch's update.
        spiked: A spike that is not yet diagnosed. `spike_fault` is its diagnosis.
        rising: The history of a loss that may have diverged, and is not yet diagnosed.
        stand_in: A loss without gradients, which may hide a NaN. It is NaN if there was no loss.
        is_examined: The step has been rerun to look behind that loss.
        rows: Where the loaders were, if it is judged after they have gone on.
        is_applied: A manual step has tried to update the weights in spite of the symptom.
        is_reported: There has been a warning that no update has applied its NaN so far.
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
    spiked: Spike | None = None
    spike_fault: Fault | None = None
    rising: LossHistory | None = None
    stand_in: float | None = None
    is_examined: bool = False
    scale: float | None = None
    rows: Bookmark | None = None
    is_applied: bool = False
    is_reported: bool = False
    is_bad: bool = False
    is_dropped: bool = False

    @property
    def recorded(self) -> StepRecord:
        assert self.record is not None
        return self.record

    def clear(self) -> None:
        """Leave nothing that awaits a diagnosis."""
        self.symptom = self.own_symptom = NO_SYMPTOM
        self.spiked = self.rising = self.diagnosed = None


@dataclass
class TrainingState:
    """What lasts from one training batch to the next. A rollback takes most of it back.

    Attributes:
        batch: The open batch, if there is one.
        window: What an earlier batch of this accumulation window has left in the gradients.
        streak: How many batches before this one were bad in a row.
        ordinary: For each of a loop's loss functions, the latest step that passed its test.
        unapplied: A copy of a batch whose NaN would end the run, but which the user's code may
            still remove before an update.
        restore_metrics: Takes back what was logged for a dropped batch. It is called once more
            later, since `on_train_batch_end` hooks may log the bad loss too.
    """

    host: Host
    policy: Policy
    reporter: FaultReporter
    scanner: StepScanner
    weights: WeightScanner
    spikes: SpikeDetector
    batch: BatchState | None = None
    window: Literal["clean", "spike", "non-finite"] = "clean"
    streak: int = 0
    ordinary: dict[int, EarlierStep] = field(default_factory=dict)
    unapplied: BatchState | None = None
    histories: dict[Optimizer, LossHistory] = field(default_factory=dict)
    restore_metrics: Callable[[], None] | None = None

    @property
    def last_ordinary(self) -> EarlierStep | None:
        return self.ordinary.get(self.host.objective)

    def go_back_to(self, step: int) -> None:
        """Forget what a rollback has undone. The open batch was computed with the old weights."""
        self.weights.start_afresh()
        self.scanner.sound_at.clear()
        self.scanner.watch_all_buffers_but(set())
        self.window, self.streak, self.ordinary, self.unapplied = "clean", 0, {}, None
        for series in range(-1, len(self.host.optimizers)):
            self.spikes.restart(series)
        for history in self.histories.values():
            history.go_back_to(step)
        if (batch := self.batch) is not None:
            batch.clear()
            batch.is_dropped, batch.is_bad = True, False
            self.restore_metrics = batch.restore_metrics
