"""The faults that a run has met, how often, and the dataset rows behind them."""

from typing import Any

from lightning_guard.checks.anomaly import messages
from lightning_guard.checks.anomaly.detect.spikes import SpikeDetector
from lightning_guard.checks.anomaly.fault import Fault

MOST_ROWS = 10_000


class FaultCounts:
    """What outlives one `fit` call and travels in a checkpoint."""

    def __init__(self) -> None:
        self.faults: dict[str, dict[str, Any]] = {}
        self.rows: dict[str, set[int | str]] = {}
        self.skipped_batches = 0
        self.rollbacks = 0
        self.lr_factor = 1.0
        self.bundles = 0
        self.spikes = SpikeDetector()

    def count_unlocated_spike(self) -> None:
        first = {"time": None, "label": messages.label_of(None), "count": 0}
        self.faults.setdefault("spike", first)["count"] += 1

    def enter(self, fault: Fault) -> bool:
        """Count a fault, and return whether it is new."""
        first = {"time": fault.time, "label": messages.label_of(fault), "count": 0}
        entry = self.faults.setdefault(fault.key, first)
        entry["count"] += 1
        # Only a fault's first batch gets the experiment that can acquit its rows.
        if entry.setdefault("follows_data", fault.follows_data) and fault.rows:
            rows = self.rows.setdefault(fault.position["phase"] or "train", set())
            for row in fault.rows.indices[: MOST_ROWS - len(rows)]:
                rows.add(row if isinstance(row, int) else str(row))
        return entry is first

    @property
    def total(self) -> int:
        return sum(fault["count"] for fault in self.faults.values())

    def sorted_rows(self) -> dict[str, list[int | str]]:
        return {
            phase: sorted(rows, key=lambda row: (isinstance(row, str), row))
            for phase, rows in self.rows.items()
            if rows
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "faults": {key: dict(fault) for key, fault in self.faults.items()},
            "rows": self.sorted_rows(),
            "skipped_batches": self.skipped_batches,
            "rollbacks": self.rollbacks,
            "lr_factor": self.lr_factor,
            "bundles": self.bundles,
            "spikes": self.spikes.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.faults = {key: dict(fault) for key, fault in state["faults"].items()}
        self.rows = {phase: set(rows) for phase, rows in state["rows"].items()}
        self.skipped_batches = state["skipped_batches"]
        self.rollbacks, self.lr_factor = state.get("rollbacks", 0), state.get("lr_factor", 1.0)
        self.bundles = state["bundles"]
        self.spikes.load_state_dict(state["spikes"])
