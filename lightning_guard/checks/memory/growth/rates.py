"""Put figures to a rise: per step, per epoch and per second."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from statistics import median

from lightning_guard.checks.memory.growth import classify
from lightning_guard.checks.memory.growth.classify import Explanation
from lightning_guard.checks.memory.growth.trend import (
    FILES,
    HELD,
    MB,
    OBJECT_BYTES,
    PRIVATE,
    Rise,
    Trend,
)
from lightning_guard.checks.memory.holders.capacity import Circumstances
from lightning_guard.checks.memory.holders.diff import Measure
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.checks.memory.sample.workers import Worker
from lightning_guard.checks.memory.verdict import MemoryVerdict
from lightning_guard.compat.limits import Resource
from lightning_guard.findings.fields import Phase

MUCH_COPIED = 128 * MB

_RESOURCES: dict[Measure, Resource] = {"files": "files", "device": "device"}


def verdict(
    trend: Trend,
    rise: Rise,
    first: Reading,
    explanation: Explanation,
    phase: Phase | None,
    context: MemoryContext,
) -> MemoryVerdict:
    """Return the verdict on a rise whose part since `first` has been explained."""
    assert explanation.cause is not None
    gauge, readings = rise.gauge, rise.readings
    start, last = readings[0].when, readings[-1].when

    def slope(level: Callable[[Reading], int]) -> float:
        pairs = (
            (level(b) - level(a), trend.position(b) - trend.position(a))
            for a, b in pairwise(readings)
        )
        return max(median(dy / dx for dy, dx in pairs), 0.0)

    between = trend.position(readings[-1]) - trend.position(first)
    own = rise.slope.typical - explanation.bounded / between
    # A census is more exact than the gauge, except for what malloc itself has counted.
    by_malloc = gauge is HELD and OBJECT_BYTES * slope(lambda r: r.objects) < 0.3 * own
    is_exact = (gauge.measure != "bytes" or by_malloc) and not explanation.bounded
    if explanation.held and not is_exact:
        own = explanation.held / between
    growth: dict[Measure, float] = {"files": slope(FILES.level)}
    if gauge.measure in ("files", "workers"):
        growth["bytes"] = slope(PRIVATE.level if gauge.process == "worker" else HELD.level)
    growth["bytes" if gauge.measure == "device" else gauge.measure] = own

    if trend.unit == "epoch":
        stepping = phase or trend.phase
        steps = last.steps.get(stepping, 0) - start.steps.get(stepping, 0)
        per_epoch, per_step = 1.0, rise.span / steps if steps else None
    else:
        per_epoch, per_step = context.host.epoch_length(trend.phase), 1.0  # type: ignore[assignment]
    per_second = rise.span / (last.seconds - start.seconds)
    in_memory: Resource = "device" if gauge.process == "device" else "memory"
    paces: dict[Resource, float] = {in_memory: growth["bytes"]}
    if gauge.process == "main" or gauge.measure == "workers":
        paces |= {"files": slope(FILES.level), "shared": slope(lambda r: r.shared)}
    if gauge.measure == "files":
        paces["files"] = own / (len(readings[-1].workers) if gauge.process == "worker" else 1)

    trained = last.steps.get("train", 0) - start.steps.get("train", 0)
    return MemoryVerdict(
        cause=explanation.cause,
        process=gauge.process,
        phase=phase,
        measure=gauge.measure,
        holder=explanation.holder,
        per_epoch={name: n * per_epoch for name, n in growth.items()} if per_epoch else {},
        per_step={name: n * per_step for name, n in growth.items()} if per_step else {},
        per_second={name: n * per_second for name, n in paces.items() if n > 0},
        to_come=explanation.to_come if gauge.measure != "files" else None,
        share=explanation.share,
        others=explanation.others,
        reach=explanation.reach,
        is_unseen=explanation.unseen,
        bystander=None if explanation.holder else explanation.bystander,
        seconds_per_epoch=per_epoch / per_second if per_epoch else None,
        seconds_per_step=(last.seconds - start.seconds) / trained if trained else None,
    )


def copying(reading: Reading, context: MemoryContext) -> MemoryVerdict | None:
    """Search for a dataset that forked workers have copied much of, however quickly."""
    known = {pid: w for pid, w in context.loaders.workers.items() if pid in reading.workers}
    if not known:
        return None
    pid = max(known, key=lambda pid: reading.workers[pid].private)
    phase, worker = known[pid].phase, reading.workers[pid]
    inspection = context.loaders.inspect([pid]).get(pid)
    if inspection is None or (holder := classify.copied_container(inspection)) is None:
        return None
    siblings = [reading.workers[p] for p, each in known.items() if each.phase == phase]
    copied = sum(classify.copied_bytes(inspection, sibling.private) for sibling in siblings)
    to_come = max(classify.copyable_bytes(inspection) * len(siblings) - copied, 0)
    is_under_way = copied >= 24 * MB * len(siblings) and to_come >= 2 * MUCH_COPIED
    if copied < MUCH_COPIED and not is_under_way:
        return None
    born, now = worker.first_seen, reading.when
    steps = max(now.steps.get(phase, 0) - born.steps.get(phase, 0), 1)
    length = context.host.epoch_length(phase)
    return MemoryVerdict(
        cause="copy_on_write",
        process="worker",
        phase=phase,
        holder=holder,
        per_epoch={"bytes": min(copied / steps * length, copied + to_come)} if length else {},
        per_step={"bytes": copied / steps},
        per_second={"memory": copied / max(now.seconds - born.seconds, 1.0)},
        to_come=to_come,
    )


def phase_of_workers(rise: Rise, known: Mapping[int, Worker]) -> Phase | None:
    """Return the phase of the loaders whose workers grew most."""
    before, after = rise.readings[0].workers, rise.readings[-1].workers
    growth: Counter[Phase] = Counter()
    for pid, worker in after.items():
        name = "files" if rise.gauge.measure == "files" else "private"
        gain = getattr(worker, name) - getattr(before.get(pid), name, 0)
        growth[known[pid].phase if pid in known else worker.first_seen.phase] += gain
    return growth.most_common(1)[0][0] if growth else None


def circumstances(
    trend: Trend,
    rise: Rise,
    first: Reading,
    phase: Phase,
    context: MemoryContext,
    emptied: frozenset[str],
) -> Circumstances:
    then, now = first.when, rise.readings[-1].when
    within_epoch = trend.unit == "step"
    done = trend.position(rise.readings[-1]) - trend.origin
    length = context.host.epoch_length(trend.phase)
    # An epoch of unknown length that is expected to end is taken to be halfway.
    unknown = done if context.host.expects_an_end(trend.phase) else None
    return Circumstances(
        room=context.room(_RESOURCES.get(rise.gauge.measure, "memory")),
        steps=now.steps.get(phase, 0) - then.steps.get(phase, 0),
        epochs=now.epochs.get(trend.phase, 0) - then.epochs.get(trend.phase, 0),
        within_epoch=within_epoch,
        steps_left=max(length - done, 0) if length else unknown,
        passes=now.epochs.get(trend.phase, 0),
        samples=context.loaders.samples(phase),
        all_samples=context.loaders.samples(),
        emptied=emptied,
    )


def paces(readings: Sequence[Reading]) -> dict[Resource, float]:
    """Return how fast a rank has been using up the limits that it shares with others."""
    first, last = readings[0], readings[-1]
    level = HELD.level if last.heap else lambda reading: reading.main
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
