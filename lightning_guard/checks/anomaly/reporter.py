"""Count faults, and report each of them once."""

from dataclasses import replace

from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.fault_counts import FaultCounts, in_order
from lightning_guard.checks.anomaly.metrics import AnomalyMetrics
from lightning_guard.checks.anomaly.policy import ENDINGS
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.runner import Runner
from lightning_guard.findings import terminal


class FaultReporter:
    """Counts in `FaultCounts`, so a resumed run does not report an old fault again.

    Attributes:
        metrics: The logged scalars, which are brought up to date before each report.
    """

    def __init__(self, runner: Runner, counts: FaultCounts) -> None:
        self.counts, self._runner, self._outputs = counts, runner, runner.host.outputs
        self.metrics: AnomalyMetrics | None = None
        counts.begin(self._outputs.run_id)
        self._reports, self._faults_before = 0, counts.own.faults.total()

    def report(self, fault: Fault, *, shared: bool = True) -> None:
        """Report a fault if it is new or has consequences, and then raise, stop or warn."""
        runner = self._runner
        if fault.severity == "note":
            self.note(replace(fault, cause="not_checked"))
        elif runner.ignores(fault.cause):
            return
        elif self.counts.enter(fault) or fault.action in (*ENDINGS, "rollback"):
            if self.metrics:
                self.metrics.flush()
            self._reports += 1
            runner.react(runner.report(fault, shared=shared), fault.action)
        elif self.counts.faults[fault.key]["time"] < self._outputs.began:
            runner.note_repeat(fault.cause)

    def note(self, note: Diagnosis) -> None:
        """Leave a note, unless an earlier call of this run has left it."""
        said = ((other.run_id, other.summary) for other in self._runner.check.findings)
        if (self._outputs.run_id, note.summary) not in said:
            self._runner.report(note)

    def summarise(self) -> None:
        """Print what the reports have not said: the repeats, and all their rows."""
        own = self.counts.own
        total = own.faults.total()
        new = total - self._faults_before
        if self._runner.host.rank or not (new and (new > self._reports or own.skipped_batches)):
            return
        batches = "batch" if total == 1 else "batches"
        rollbacks = f", {len(own.rollbacks)} rolled back" if own.rollbacks else ""
        lines = [f"{total} anomalous {batches}, {own.skipped_batches} skipped{rollbacks}."]
        lines += [f"  {count} x {own.labels[key]}" for key, count in own.faults.items()]
        for phase, indices in in_order(own.rows).items():
            lines.append(f"  Rows of the {phase} dataset: {', '.join(map(str, indices))}")
        terminal.say(*lines)
