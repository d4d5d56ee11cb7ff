"""Readings on their way to the loggers and the TensorBoard tab."""

from collections.abc import Sequence
from time import perf_counter

from lightning_guard.checks.memory.growth.by_phase import Curve, Point
from lightning_guard.checks.memory.growth.trend import MB
from lightning_guard.checks.memory.limits.forecast import Forecast, Share
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.schedule import Sampler
from lightning_guard.compat.devices import pinned_bytes

SECONDS_APART = 10.0


class Metrics:
    """Logs scalars every few seconds, and the curve less and less often."""

    def __init__(self, sampler: Sampler) -> None:
        self.neighbours: Sequence[Share] = ()
        self.forecast: Forecast | None = None
        self.queued: dict[str, int] = {}
        self.sampler, self._curve = sampler, Curve()
        self._noted: Reading | None = None
        self._workers: list[int] = []  # the most since the last scalars: they may have exited
        self._waited = (sampler.pace.steps, sampler.pace.waited)
        self._scalars_due = self._record_due = perf_counter() + SECONDS_APART

    def note(self, *, log: bool = False, record: bool = False) -> None:
        """Take in the sampler's latest reading. The flags send it out even if it is not due."""
        reading, host = self.sampler.latest, self.sampler.surroundings.host
        if reading is None or not (host.rank == 0 and host.has_loggers):
            return
        outputs, now = host.outputs, perf_counter()
        is_new, self._noted = reading is not self._noted, reading
        with self.sampler.budget.spending():
            if is_new:
                self._curve.add(self._point(reading, host.global_step))
                if len(reading.workers) >= len(self._workers):
                    self._workers = [worker.private for worker in reading.workers.values()]
            if is_new and (log or now >= self._scalars_due) and not host.is_rehearsing:
                self._scalars_due = now + SECONDS_APART
                host.log({f"guard/memory/{k}": v for k, v in self._scalars(reading).items()})
            if (record or now >= self._record_due) and outputs.has_board:
                self._record_due = now + max(SECONDS_APART, reading.when.seconds / 20)
                outputs.record("memory", self._curve.record() | self._prospects())

    def _point(self, reading: Reading, step: int) -> Point:
        """Count the machine's other ranks in, since the limit and the forecast do."""
        main = reading.main + sum(each.main for each in self.neighbours)
        workers = reading.in_workers + sum(each.workers for each in self.neighbours)
        device = reading.device.allocated if reading.device else None
        return Point(reading.when.seconds, step, reading.when.phase, main, workers or None, device)

    def _scalars(self, reading: Reading) -> dict[str, float]:
        pace, device = self.sampler.pace, reading.device
        (steps, waited), self._waited = self._waited, (pace.steps, pace.waited)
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
            "room": min(
                (usage.room for usage in self.sampler.surroundings.usages("memory")), default=None
            ),
            "device_allocated": device.allocated if device else None,
            "device_reserved": device.reserved if device else None,
        }
        scalars = {f"{name}_mb": size / MB for name, size in sizes.items() if size is not None}
        scalars |= {"open_files_count": reading.files, "workers_count": len(workers)}
        if pace.steps > steps:
            scalars["data_wait_ms"] = 1e3 * (pace.waited - waited) / (pace.steps - steps)
        return scalars

    def _prospects(self) -> dict[str, object]:
        surroundings = self.sampler.surroundings
        in_ram = (usage for usage in surroundings.usages("memory") if usage.scope)
        limit = min(in_ram, key=lambda usage: usage.room, default=None)
        forecast = None
        if self.forecast and limit:
            forecast = {
                "bytes_per_second": self.forecast.per_second,
                "seconds_to_limit": limit.room / self.forecast.per_second,
                "finishes_first": self.forecast.finishes_first,
            }
        return {"limit_bytes": limit and limit.size, "forecast": forecast}
