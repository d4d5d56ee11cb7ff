"""Work out how fast memory grows: per step, per epoch and per second."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from lightning_guard.checks.memory.growth import classify
from lightning_guard.checks.memory.growth.trend import MB, OBJECT_BYTES, Gauge, Rise
from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat.limits import Resource

MUCH_COPIED = 128 * MB


def add_rates(verdict: MemoryVerdict, rise: Rise, first: Reading, context: MemoryContext) -> None:
    """Complete the verdict on a rise, whose part since the reading `first` it explains."""
    gauge, trend, between = rise.gauge, rise.trend, rise.span_since(first)
    own = rise.slope.typical - verdict.bounded / between
    # A census is more exact than the gauge, except for what malloc itself has counted.
    in_small_objects = OBJECT_BYTES * rise.slope_of(lambda reading: reading.objects)
    by_malloc = gauge is Gauge.HELD and in_small_objects < 0.3 * own
    is_exact = (gauge.measure != "bytes" or by_malloc) and not verdict.bounded
    if verdict.held and not is_exact:
        own = verdict.held / between
    growth: dict[Measure, float] = {"bytes": own, "files": rise.slope_of(Gauge.FILES.level)}
    if gauge.measure in ("files", "workers"):
        growth["bytes"] = rise.slope_of(gauge.in_bytes.level)
    resource: Resource = "device" if gauge is Gauge.DEVICE else "memory"
    paces = {resource: growth["bytes"]}
    if gauge.process == "main" or gauge.measure == "workers":
        paces |= {"files": growth["files"], "shared": rise.slope_of(lambda r: r.shared)}
    if gauge.measure == "files":
        growth["files"], verdict.to_come = own, None
        paces["files"] = own / (len(rise.last.workers) if gauge.process == "worker" else 1)

    # So far all of this is per unit of the trend, which is a step or an epoch.
    passed = rise.last.when.since(rise.readings[0].when)
    units_per_second = rise.span / passed.seconds
    verdict.per_second = {name: n * units_per_second for name, n in paces.items() if n > 0}
    if steps := passed.steps[verdict.phase or trend.phase] if trend.unit == "epoch" else rise.span:
        verdict.per_step = {name: n * (rise.span / steps) for name, n in growth.items()}
    if units := 1 if trend.unit == "epoch" else context.host.epoch_length(trend.phase):
        verdict.per_epoch = {name: n * units for name, n in growth.items()}
        verdict.seconds_per_epoch = units / units_per_second
    verdict.process, verdict.measure = gauge.process, gauge.measure
    verdict.seconds_per_step = passed.seconds_per_step
    verdict.window = trend.window_name(rise.scale)


def copying(reading: Reading, context: MemoryContext) -> MemoryVerdict | None:
    """Look for a dataset that forked workers have copied much of, even too quickly for a trend."""
    known = {pid: w for pid, w in context.loaders.workers.items() if pid in reading.workers}
    pid = max(known, key=lambda pid: reading.workers[pid].private, default=0)
    if (inspection := context.loaders.inspect([pid]).get(pid)) is None:
        return None
    phase = known[pid].phase
    siblings = {each: inspection for each, worker in known.items() if worker.phase == phase}
    holder, copied, to_come = classify.copies(siblings, reading)
    is_under_way = copied >= 24 * MB * len(siblings) and to_come >= 2 * MUCH_COPIED
    if copied < MUCH_COPIED and not is_under_way:
        return None
    age = reading.when.since(reading.workers[pid].first_seen)
    per_step, length = copied / max(age.steps[phase], 1), context.host.epoch_length(phase)
    return MemoryVerdict(
        cause="copy_on_write",
        process="worker",
        phase=phase,
        holder=holder,
        per_epoch={"bytes": min(per_step * length, copied + to_come)} if length else {},
        per_step={"bytes": per_step},
        per_second={"memory": copied / max(age.seconds, 1.0)},
        to_come=to_come,
    )


def paces(readings: Sequence[Reading]) -> dict[Resource, float]:
    """Return how fast a rank has been using up the limits that it shares with others."""
    first, last = readings[0], readings[-1]
    level = Gauge.HELD.level if last.heap else lambda reading: reading.main
    seconds = last.when.seconds - first.when.seconds
    if seconds <= 0:
        return {}
    # The median, so that a one-off jump is not taken for growth.
    steps = [
        (level(b) + b.in_workers - level(a) - a.in_workers, b.shared - a.shared)
        for a, b in pairwise(readings)
    ]
    memory, shared = (max(median(column), 0) * len(steps) for column in zip(*steps, strict=True))
    return {"memory": memory / seconds, "shared": shared / seconds}
