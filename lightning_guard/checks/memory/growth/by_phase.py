"""A bounded record of a run's growth in each phase."""

from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from lightning_guard.checks.memory.growth.trend import MB, Gauge
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.findings.fields import Phase

MOST_ROWS = 32
ROWS_SHOWN = 8
_OPTIONAL = {"allocated_+MB": Gauge.HELD, "device_+MB": Gauge.DEVICE, "+files": Gauge.FILES}


@dataclass
class _Row:
    epoch: int
    phase: Phase | None
    last: Reading
    steps: int = 0
    main: int = 0
    growth: Counter[Gauge] = field(default_factory=Counter)


class GrowthByPhase:
    """How much each gauge grew in each phase of the last few epochs."""

    def __init__(self) -> None:
        self._rows: deque[_Row] = deque(maxlen=MOST_ROWS)
        self._previous: Reading | None = None

    def add(self, reading: Reading, epoch: int, phase: Phase | None) -> None:
        """Record the change since the last reading. No phase means between two Trainer calls."""
        previous, self._previous = self._previous, reading
        if previous is None:
            return
        recent = list(self._rows)[-2:]  # phases may alternate many times in an epoch
        row = next((row for row in recent if (row.epoch, row.phase) == (epoch, phase)), None)
        if row is None:
            self._rows.append(row := _Row(epoch, phase, reading))
        row.last = reading
        row.steps += reading.when.steps.total() - previous.when.steps.total()
        row.main += reading.main - previous.main
        row.growth.update({gauge: gauge.level(reading) - gauge.level(previous) for gauge in Gauge})

    def lose_track(self) -> None:
        """Say that a phase ended without a reading, so that the next change belongs to none."""
        self._previous = None

    def phase_that_grew(self, gauge: Gauge, since: Reading) -> Phase | None:
        growth: Counter[Phase | None] = Counter()
        for row in self._rows:
            if row.last.when.seconds > since.when.seconds:
                growth[row.phase] += row.growth[gauge]
        return growth.most_common(1)[0][0] if growth else since.when.phase

    def table(self) -> list[dict[str, Any]]:
        rows = [row for row in self._rows if row.steps or abs(row.main) >= MB][-ROWS_SHOWN:]
        columns = {"workers_+MB": (Gauge.PRIVATE, MB)}
        for name, gauge in _OPTIONAL.items():
            unit = 1 if gauge is Gauge.FILES else MB
            if any(round(row.growth[gauge] / unit) for row in rows):
                columns[name] = gauge, unit
        return [
            {
                "epoch": row.epoch,
                "phase": row.phase or "between calls",
                "steps": row.steps,
                "main_+MB": round(row.main / MB),
                **{name: round(row.growth[g] / unit) for name, (g, unit) in columns.items()},
            }
            for row in rows
        ]
