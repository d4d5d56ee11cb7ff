"""A bounded record of a run's growth in each phase."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from lightning_guard.checks.memory.growth.trend import (
    DEVICE,
    FILES,
    GAUGES,
    HELD,
    MB,
    PRIVATE,
    RESIDENT,
    Gauge,
)
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase

MOST_ROWS = 32
ROWS_SHOWN = 8
_MAIN = RESIDENT._replace(name="main", level=lambda reading: reading.main)


@dataclass
class _Row:
    epoch: int
    phase: Phase | None
    last: Reading
    steps: int = 0
    growth: Counter[str] = field(default_factory=Counter)


class GrowthByPhase:
    """How much each gauge grew in each phase of the last few epochs."""

    def __init__(self) -> None:
        self._rows: deque[_Row] = deque(maxlen=MOST_ROWS)
        self._previous: Reading | None = None

    def add(self, reading: Reading, epoch: int, phase: Phase | None) -> None:
        """Book the change since the last reading. No phase means between two Trainer calls."""
        previous, self._previous = self._previous, reading
        if previous is None:
            return
        recent = list(self._rows)[-2:]  # phases may alternate many times in an epoch
        row = next((row for row in recent if (row.epoch, row.phase) == (epoch, phase)), None)
        if row is None:
            self._rows.append(row := _Row(epoch, phase, reading))
        row.last = reading
        row.steps += sum(reading.when.steps.values()) - sum(previous.when.steps.values())
        row.growth.update({g.name: g.level(reading) - g.level(previous) for g in (*GAUGES, _MAIN)})

    def lose_track(self) -> None:
        """Say that a phase ended without a reading, so that the next change belongs to none."""
        self._previous = None

    def phase_that_grew(self, gauge: Gauge, since: Reading) -> Phase | None:
        growth: Counter[Phase | None] = Counter()
        for row in self._rows:
            if row.last.when.seconds > since.when.seconds:
                growth[row.phase] += row.growth[gauge.name]
        return growth.most_common(1)[0][0] if growth else since.when.phase

    def table(self) -> list[dict[str, Any]]:
        eventful = (r for r in self._rows if r.steps or abs(r.growth[_MAIN.name]) >= MB)
        rows = list(eventful)[-ROWS_SHOWN:]
        columns = {"main_+MB": (_MAIN, MB), "workers_+MB": (PRIVATE, MB)}
        optional = {"allocated_+MB": (HELD, MB), "device_+MB": (DEVICE, MB), "+files": (FILES, 1)}
        for name, (gauge, unit) in optional.items():
            if any(round(row.growth[gauge.name] / unit) for row in rows):
                columns[name] = gauge, unit
        return [
            {
                "epoch": row.epoch,
                "phase": row.phase or "between calls",
                "steps": row.steps,
                **{name: round(row.growth[g.name] / unit) for name, (g, unit) in columns.items()},
            }
            for row in rows
        ]
