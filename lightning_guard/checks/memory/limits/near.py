"""Read the limits during one Trainer call, and report one that is nearly reached."""

import math
from collections import deque
from contextlib import suppress

from lightning_guard.checks.memory.growth.trend import STEPS_APART, Process
from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.checks.memory.limits.pressure import Pressure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat.devices import DeviceMemory
from lightning_guard.compat.limits import Usage, find_limits
from lightning_guard.compat.os_counters import UNREADABLE

SECONDS_APART = 1.0
_NOTICEABLE = 0.01
"""A rise by this share of the room calls for a new reading of the limits."""
_WORTH_NAMING = 0.02
"""A holder of less than this share of what is used would mislead."""


class StepPeak:
    """Estimates how much device memory a step takes at its peak.

    The allocator's peak counter is the user's, so we never reset it, and it may stem from long ago,
    such as a search for the batch size. It describes the present steps only when it moves, which
    under a leak it does again and again. Until then we use what is allocated just before backward.
    """

    def __init__(self) -> None:
        self._counter: int | None = None
        self._moves: deque[int] = deque(maxlen=8)
        self._before_backward = 0
        self._activations: deque[int] = deque([0], maxlen=8)

    def note_before_backward(self, device: DeviceMemory) -> None:
        self._before_backward = max(self._before_backward, device.allocated)

    def usage(self, device: DeviceMemory, limit: int) -> Usage:
        """Take in a reading between two steps."""
        if self._before_backward:
            self._activations.append(max(self._before_backward - device.allocated, 0))
            self._before_backward = 0
        at_most = (device.peak or 0) - device.allocated
        if at_most > 0 and self._counter not in (None, device.peak):
            self._moves.append(at_most)
        self._counter = device.peak
        # The largest move may have been a one-off.
        recurring = sorted(self._moves)[-2] if len(self._moves) > 1 else 0
        if at_most > 0:
            recurring = min(recurring, at_most)
        transient = max(recurring, *self._activations)
        doubt = max(at_most - transient, 0)
        return Usage(
            "the device's memory", "device", None, limit, device.allocated, transient, doubt
        )


class LimitReader:
    """Reads the limits, and gives a `near_limit` verdict once for each."""

    def __init__(self, context: MemoryContext) -> None:
        self.context = context
        self.step_peak = StepPeak()
        self._limits = find_limits()
        self._last: Reading | None = None

    @property
    def safe_steps(self) -> int:
        """Return how many steps may pass before the limits are read again."""
        pressures = self.context.pressures.values()
        left = min((p.steps_left for p in pressures if not p.is_reported), default=math.inf)
        return int(max(min(left / 8, STEPS_APART), 1))

    def update(self, reading: Reading, *, if_changed: bool) -> list[MemoryVerdict]:
        if if_changed and self._last and not self._has_changed(self._last, reading):
            return []
        self._last = reading
        usages: dict[object, Usage] = {}
        for limit in self._limits:
            with suppress(*UNREADABLE, ValueError):  # denied, or a limit that has been lifted
                usages[limit] = limit()
        if (device := reading.device) and device.limit:
            usages["device"] = self.step_peak.usage(device, device.limit)
        verdicts = []
        moment = reading.when.seconds, reading.when.steps.total()
        for key, usage in usages.items():
            pressure = self.context.pressures.setdefault(key, Pressure(usage))
            pressure.update(usage, *moment)
            # Before the first step there is nothing to save, and no step to stop at.
            is_near = moment[1] and pressure.is_near(self._own_part(usage, reading))
            if is_near and not pressure.is_reported:
                pressure.is_reported = True
                verdicts.append(self._verdict(pressure, reading))
        return verdicts

    def end_epoch(self) -> None:
        for pressure in self.context.pressures.values():
            pressure.end_epoch()

    def _has_changed(self, last: Reading, now: Reading) -> bool:
        room = self.context.room
        return (
            now.when.seconds - last.when.seconds >= SECONDS_APART
            or self.safe_steps < STEPS_APART
            or now.total - last.total > _NOTICEABLE * room("memory")
            or now.footprint.mapped - last.footprint.mapped > _NOTICEABLE * room("memory")
            or now.shared - last.shared > _NOTICEABLE * room("shared")
            or now.files - last.files > _NOTICEABLE * room("files")
            or now.device != last.device
        )

    def _own_part(self, usage: Usage, reading: Reading) -> float:
        if usage.scope is None:
            return math.inf
        if usage.resource == "shared":
            return math.inf if reading.workers else reading.shared
        return reading.total * self.context.host.ranks_per_machine

    def _verdict(self, pressure: Pressure, reading: Reading) -> MemoryVerdict:
        usage = pressure.usage
        process: Process = "main"
        measure: Measure = "files" if usage.resource == "files" else "bytes"
        if usage.resource == "device":
            process = measure = "device"
        elif usage.scope and usage.resource == "memory" and reading.in_workers > reading.main:
            process = "worker"
        largest = None
        with suppress(MemoryError, *UNREADABLE):
            if process == "worker":
                pid = max(reading.workers, key=lambda pid: reading.workers[pid].private)
                inspections = self.context.loaders.inspect([pid])
            else:
                inspections = self.context.inspect_main()
            holdings = (held for each in inspections.values() for held in each.census.values())
            largest = max(holdings, key=lambda holding: holding.own[measure], default=None)
        if largest and largest.own[measure] < _WORTH_NAMING * usage.used:
            largest = None
        per_step = pressure.per_step
        length = self.context.host.epoch_length(reading.when.phase)
        unit: Measure = "files" if measure == "files" else "bytes"
        return MemoryVerdict(
            cause="near_limit",
            process=process,
            phase=reading.when.phase,
            measure=measure,
            per_epoch={unit: per_step * length} if length and per_step > 0 else {},
            per_step={unit: per_step} if per_step > 0 else {},
            per_second={usage.resource: pressure.per_second},
            largest=largest,
            usages=[usage],
        )
