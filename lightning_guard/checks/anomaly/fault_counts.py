"""The faults that a run has met, how often, and the dataset rows behind them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lightning_guard.checks.anomaly.detect.spikes import SpikeDetector
from lightning_guard.checks.anomaly.fault import Fault

RowsByPhase = dict[str, set[int | str]]

MOST_ROWS = 10_000
_MOST_SKIPS = 1000
_UNLOCATED = {"spike": "spike, not located", "removed": "NaN or Inf that was removed, not located"}


@dataclass
class RunCounts:
    """One run's part of the counts, without what it has taken over from a checkpoint.

    Attributes:
        skips: The global steps of the first skipped batches.
        rollbacks: For each, the global step at which it was made and the one that it went back to.
    """

    run_id: str = ""
    is_resumed: bool = False
    faults: Counter[str] = field(default_factory=Counter)
    labels: dict[str, str] = field(default_factory=dict)
    rows: RowsByPhase = field(default_factory=dict)
    skipped_batches: int = 0
    skips: list[int] = field(default_factory=list)
    rollbacks: list[tuple[int, int]] = field(default_factory=list)


class FaultCounts:
    """What outlives one `fit` call and travels in a checkpoint, and this run's `own` part of it."""

    def __init__(self) -> None:
        self.faults: dict[str, dict[str, Any]] = {}
        self.rows: RowsByPhase = {}
        self.own = RunCounts()
        self.skipped_batches = 0
        self.rollbacks = 0
        self.lr_factor = 1.0
        self.bundles = 0
        self.spikes = SpikeDetector()

    def begin(self, run_id: str) -> None:
        if self.own.run_id != run_id:
            self.own = RunCounts(run_id)

    def knows(self, key: str) -> bool:
        """Say whether this run has met a fault, or the one that it resumes."""
        return key in (self.faults if self.own.is_resumed else self.own.faults)

    def count_skip(self, step: int) -> None:
        self.skipped_batches += 1
        self.own.skipped_batches += 1
        if len(self.own.skips) < _MOST_SKIPS:
            self.own.skips.append(step)

    def count_rollback(self, step: int, back_to: int) -> None:
        self.rollbacks += 1
        self.own.rollbacks.append((step, back_to))

    def count_unlocated(self, kind: str) -> None:
        """Count a fault that was not rerun, since others of its kind have been."""
        self._count(kind, _UNLOCATED[kind])

    def enter(self, fault: Fault) -> bool:
        """Count a fault, and return whether it is new."""
        is_new, entry = not self.knows(fault.key), self._count(fault.key, fault.label)
        if is_new:
            entry["time"] = fault.time
        # Only a fault's first batch gets the experiment that can show its rows to be innocent.
        if entry.setdefault("follows_data", fault.follows_data) and fault.rows:
            for by_phase in (self.rows, self.own.rows):
                rows = by_phase.setdefault(fault.position["phase"] or "train", set())
                for row in fault.rows.indices[: MOST_ROWS - len(rows)]:
                    rows.add(row if isinstance(row, int) else str(row))
        return is_new

    def _count(self, key: str, label: str) -> dict[str, Any]:
        entry = self.faults.setdefault(key, {"time": None, "label": label, "count": 0})
        entry["count"] += 1
        self.own.faults[key] += 1
        self.own.labels[key] = entry["label"]
        return entry

    @property
    def total(self) -> int:
        return sum(fault["count"] for fault in self.faults.values())

    def state_dict(self) -> dict[str, Any]:
        return {
            "faults": {key: dict(fault) for key, fault in self.faults.items()},
            "rows": in_order(self.rows),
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


def in_order(by_phase: RowsByPhase) -> dict[str, list[int | str]]:
    return {
        phase: sorted(rows, key=lambda row: (isinstance(row, str), row))
        for phase, rows in by_phase.items()
        if rows
    }
