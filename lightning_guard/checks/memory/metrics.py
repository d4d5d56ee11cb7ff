"""Readings on their way to the loggers and the TensorBoard tab."""

from collections.abc import Sequence
from time import perf_counter

from lightning_guard.checks.memory.growth.curve import ChartPoint, MemoryChart
from lightning_guard.checks.memory.growth.trend import MB
from lightning_guard.checks.memory.limits.forecast import RankReport, finishes_first
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.schedule import Sampler
from lightning_guard.checks.memory.verdict import Key
from lightning_guard.compat.devices import pinned_bytes

SECONDS_APART = 10.0


class MemoryMetrics:
    """Logs scalars every few seconds, and the curve less and less often.

    Attributes:
        pressing: The keys of the findings, not withdrawn, whose forecast is that RAM runs out.
    """

    def __init__(self, sampler: Sampler) -> None:
        self.pressing: set[Key] = set()
        self._neighbours: Sequence[RankReport] = ()
        self.queued: dict[str, int] = {}
        self.sampler, self._curve = sampler, MemoryChart()
        self._noted: Reading | None = None
        self._workers: list[int] = []  # the most since the last scalars: they may have exited
        self._waited = (sampler.batches, sampler.waited)
        self._scalars_due = self._record_due = perf_counter() + SECONDS_APART

    def note(self, *, log: bool = False, record: bool = False) -> None:
        """Take in the sampler's latest reading. The flags send it out even if it is not due."""
        reading, host = self.sampler.latest, self.sampler.context.host
        if reading is None or not (host.rank == 0 and host.has_loggers):
            return
        outputs, now = host.outputs, perf_counter()
        is_new, self._noted = reading is not self._noted, reading
        with self.sampler.budget.spending():
            if is_new:
                self._curve.add(ChartPoint.of(reading, host.global_step))
                if len(reading.workers) >= len(self._workers):
                    self._workers = [worker.private for worker in reading.workers.values()]
            if is_new and (log or now >= self._scalars_due) and not host.is_rehearsing:
                self._scalars_due = now + SECONDS_APART
                host.log({f"guard/memory/{k}": v for k, v in self._scalars(reading).items()})
            if (record or now >= self._record_due) and outputs.has_board:
                self._record_due = now + max(SECONDS_APART, reading.when.seconds / 20)
                outputs.record("memory", self._curve.record() | self._prospects(reading))

    def hear_from(self, neighbours: Sequence[RankReport]) -> None:
        """Take in the latest reports of the machine's other ranks."""
        self._neighbours = neighbours
        points = [each.point for each in neighbours if each.point]
        if self.sampler.latest and 0 < len(points) == len(neighbours):
            self._curve.add_others(self.sampler.latest.when.seconds, points)

    def _scalars(self, reading: Reading) -> dict[str, float]:
        sampler, device = self.sampler, reading.device
        (steps, waited), self._waited = self._waited, (sampler.batches, sampler.waited)
        workers, self._workers = self._workers, []
        sizes = {
            "main": reading.main,
            "workers": sum(workers),
            "largest_worker": max(workers, default=0),
            "total": reading.main + sum(workers),
            "allocated": reading.heap.used if reading.heap else None,
            "shared": reading.shared,
            "pinned": pinned_bytes(),
            "prefetch": sum(self.queued.values()),
            "room": min((usage.room for usage in sampler.context.usages("memory")), default=None),
            "device_allocated": device.allocated if device else None,
            "device_reserved": device.reserved if device else None,
        }
        scalars = {f"{name}_mb": size / MB for name, size in sizes.items() if size is not None}
        scalars |= {"open_files_count": reading.files, "workers_count": len(workers)}
        if sampler.batches > steps:
            scalars["data_wait_ms"] = 1e3 * (sampler.waited - waited) / (sampler.batches - steps)
        return scalars

    def _prospects(self, reading: Reading) -> dict[str, object]:
        """Return the nearest limit and, while a finding stands, a forecast at the present rate."""
        pressures = self.sampler.context.pressures.values()
        in_ram = (p for p in pressures if p.usage.resource == "memory" and p.usage.scope)
        pressure = min(in_ram, key=lambda each: each.usage.room, default=None)
        if pressure is None:
            return {"limit_bytes": None, "forecast": None}
        limit, reported = pressure.usage, self.sampler.reported
        per_second, per_step = reported.rate or (0.0, None)
        per_second += sum(each.rate for each in self._neighbours)
        if self.pressing.difference(reported.growing, *(each.growing for each in self._neighbours)):
            per_second = per_second or pressure.per_second  # a `near_limit` has no trend
        forecast = None
        if self.pressing and per_second > 0:
            seconds_left = self.sampler.seconds_left(reading, per_step)
            forecast = {
                "bytes_per_second": per_second,
                "seconds_to_limit": limit.room / per_second,
                "finishes_first": finishes_first(limit, per_second, seconds_left),
            }
        return {"limit_bytes": limit.size, "forecast": forecast}
