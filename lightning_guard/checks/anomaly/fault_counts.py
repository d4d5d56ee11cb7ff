"""The faults that a run has met, how often, and the dataset rows behind them."""

from typing import Any

from lightning_guard.checks.anomaly.detect.spikes import SpikeDetector
from lightning_guard.checks.anomaly.explain.blame import fault_key
from lightning_guard.findings.finding import Finding

MOST_ROWS = 10_000


class Ledger:
    """What outlives one `fit` call and travels in a checkpoint."""

    def __init__(self) -> None:
        self.faults: dict[str, dict[str, Any]] = {}
        self.rows: dict[str, set[int | str]] = {}
        self.skipped_batches = 0
        self.bundles = 0
        self.spikes = SpikeDetector()

    def count_unlocated_spike(self) -> None:
        first = {"time": None, "label": "spike, not located", "count": 0}
        self.faults.setdefault("spike", first)["count"] += 1

    def enter(self, finding: Finding) -> bool:
        """Count a fault, and return whether it is new."""
        place = f" at {finding.file}:{finding.line}" if finding.file else ""
        place = place or f" in {finding.evidence.get('place') or finding.module or finding.phase}"
        first = {"time": finding.time, "label": finding.cause + place, "count": 0}
        fault = self.faults.setdefault(fault_key(finding), first)
        fault["count"] += 1
        # Only a fault's first batch gets the experiment that can acquit its rows.
        if fault.setdefault("follows_data", finding.evidence.get("follows_data", True)):
            rows = self.rows.setdefault(finding.phase or "train", set())
            for row in finding.evidence.get("dataset_indices", ())[: MOST_ROWS - len(rows)]:
                rows.add(row if isinstance(row, int) else str(row))
        return fault is first

    @property
    def total(self) -> int:
        return sum(fault["count"] for fault in self.faults.values())

    def sorted_rows(self) -> dict[str, list[int | str]]:
        return {
            phase: sorted(rows, key=lambda row: (isinstance(row, str), row))
            for phase, rows in self.rows.items()
            if rows
        }

    def summary(self) -> list[str]:
        batches = "batch" if self.total == 1 else "batches"
        lines = [f"{self.total} anomalous {batches}, {self.skipped_batches} skipped."]
        lines += [f"  {fault['count']} x {fault['label']}" for fault in self.faults.values()]
        for phase, rows in self.sorted_rows().items():
            lines.append(f"  Rows of the {phase} dataset: {', '.join(map(str, rows))}")
        return lines

    def state_dict(self) -> dict[str, Any]:
        return {
            "faults": {key: dict(fault) for key, fault in self.faults.items()},
            "rows": self.sorted_rows(),
            "skipped_batches": self.skipped_batches,
            "bundles": self.bundles,
            "spikes": self.spikes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.faults = {key: dict(fault) for key, fault in state["faults"].items()}
        self.rows = {phase: set(rows) for phase, rows in state["rows"].items()}
        self.skipped_batches = state["skipped_batches"]
        self.bundles = state["bundles"]
        self.spikes.load_state_dict(state["spikes"])
