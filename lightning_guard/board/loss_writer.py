"""The training loss over a whole run, in bounded space, for the Guard tab's first chart."""

from time import monotonic
from typing import Any

from lightning_guard.board.heat_map_writer import REFRESH_GROWTH, REFRESH_SECONDS
from lightning_guard.board.thinning import Point, with_extremes
from lightning_guard.findings.outputs import Outputs

_STRETCHES, _MOST_WAITING = 200, 4096


class LossChart:
    """Each `fit` has a record of its own, so that a resumed run can show what came before it.

    Attributes:
        lines: For each optimizer or loss function, its losses by the step at which Lightning logs.
    """

    def __init__(self, outputs: Outputs, first_step: int) -> None:
        self.lines: dict[int, list[Point]] = {}
        self._outputs, self._name = outputs, f"loss/{outputs.run_id}/{first_step}"
        self._began = self._written_at = monotonic()

    @property
    def is_due(self) -> bool:
        wait = max(REFRESH_SECONDS, REFRESH_GROWTH * (self._written_at - self._began))
        return monotonic() - self._written_at >= wait

    def add(self, line: int, step: int, loss: float) -> None:
        (points := self.lines.setdefault(line, [])).append((step, loss))
        if len(points) > _MOST_WAITING:
            points[:] = with_extremes(points, _STRETCHES)

    def write(self, **marks: Any) -> None:
        lines = [
            [(step, float(f"{loss:.4g}")) for step, loss in with_extremes(points, _STRETCHES)]
            for points in self.lines.values()
        ]
        self._outputs.record(self._name, {"lines": lines, **marks})
        self._written_at = monotonic()
