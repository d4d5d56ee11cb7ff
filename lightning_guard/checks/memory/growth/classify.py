"""From two inspections of some processes, say what made a gauge rise between them."""

from collections.abc import Callable, Sequence

from lightning_guard.checks.memory.growth.bound import Bound
from lightning_guard.checks.memory.growth.trend import MB, Gauge, Rise
from lightning_guard.checks.memory.holders.diff import Grower, Holding, Measure, compare, merged
from lightning_guard.checks.memory.holders.inspection import Inspection, Inspections
from lightning_guard.checks.memory.sample.process_tree import Reading
from lightning_guard.checks.memory.verdict import MemoryCause, MemoryVerdict
from lightning_guard.compat.autograd import SAVED_TENSORS_ARE_VISIBLE

LEAST_COPIED = 64 * MB
"""Less copy-on-write than this is lost among what every forked worker touches."""
WORKER_OVERHEAD = 16 * MB
"""What a worker copies of the interpreter itself, whatever its dataset."""
# Shares of a rise. A census samples large containers, so its sums are good to tens of percent.
_MOST = 0.5
_ENOUGH_TO_BLAME = 0.3
_TRACE_OF_A_GRAPH = 0.1  # autograd hides the rest of what it keeps
_WORTH_NAMING = 0.1
_NOISE = 0.002
_NEWLY_MADE = 0.3
"""A holder that had less than this share of its gain before was not growing then."""


def growers_between(before: Inspections, after: Inspections) -> list[Grower]:
    pairs = ((before[pid].census, after[pid].census) for pid in after if pid in before)
    return merged([grower for pair in pairs for grower in compare(*pair)])


def explain(
    rise: Rise,
    grown: float,
    before: Inspections,
    bound_of: Callable[[Grower], Bound],
    after: Inspections,
    appraised: Sequence[Grower] = (),
) -> MemoryVerdict | None:
    """Explain `grown`, the part of a rise between two inspections. `None` means it is harmless.

    Args:
        appraised: Better figures for some holders than the inspections have.
    """
    measure = rise.gauge.measure
    by_path = {each.after.path: each for each in (*growers_between(before, after), *appraised)}
    growers = list(by_path.values())
    unseen = _credit_unseen(growers, grown) if measure == "bytes" else None
    loose: list[tuple[Grower, float | None]] = []
    bounded = 0.0
    for grower in sorted(growers, key=lambda grower: -grower.gain[measure]):
        gain = grower.gain[measure]
        # A leak was growing before the first census too, unlike an object that was just made.
        had = grower.before.total[measure] * grower.processes
        if gain < _NOISE * grown or (had < _NEWLY_MADE * gain and grower is not unseen):
            continue
        if (bound := bound_of(grower)).fits:
            bounded += gain
        else:
            loose.append((grower, bound.to_come))
    steady = [pair for pair in loose if not _is_a_jump(pair[0], measure, grown)]
    if sum(grower.gain[measure] for grower, _ in steady) >= _MOST * (grown - bounded):
        loose = steady
    held: float = sum(grower.gain[measure] for grower, _ in loose)
    matters = held / grown * rise.amount >= _MOST * rise.floor or not bounded
    if loose and matters and held >= _ENOUGH_TO_BLAME * (grown - bounded):
        top, to_come = loose[0]
        verdict = MemoryVerdict(_cause_of(top, measure), holder=top.after, to_come=to_come)
        verdict.bounded, verdict.is_unseen = bounded, top is unseen
        if top.after.is_rough and grown > bounded:  # the gauge knows the rate better
            verdict.held = grown - bounded
        else:
            verdict.held, verdict.share = held, top.gain[measure] / held
            large = (each for each, _ in loose[1:] if each.gain[measure] >= _WORTH_NAMING * held)
            verdict.others = [each.after for each in large]
        return verdict
    if bounded >= _MOST * grown:
        return None
    cause = _cause_without_holder(rise, grown - bounded, before, after)
    if cause == "copy_on_write":
        holder, copied, to_come = copies(after, rise.last)
        verdict = MemoryVerdict(cause, holder=holder, bounded=bounded, to_come=to_come)
        return verdict if copied + to_come >= LEAST_COPIED else None
    lengthening = [grower for grower in growers if grower.new_items > 0]
    longest = max(lengthening, key=lambda grower: grower.new_items, default=None)
    bystander = longest.after if longest else None
    return cause and MemoryVerdict(cause, bounded=bounded, bystander=bystander)


def copies(workers: Inspections, reading: Reading) -> tuple[Holding | None, int, int]:
    """Return the container that forked workers copy most of, and the bytes copied and to come."""
    containers: list[Holding] = []
    copied = copyable = 0
    for pid, worker in workers.items():
        holdings = worker.census.values()
        large = [each for each in holdings if each.count and each.own["pages"] >= WORKER_OVERHEAD]
        if worker.copied and large:
            containers += large
            pages = sum(each.own["pages"] for each in holdings)
            private = min(reading.workers[pid].private - WORKER_OVERHEAD, worker.copied)
            copied += max(min(private - worker.allocated, pages), 0)
            copyable += pages
    holder = max(containers, key=lambda each: each.own["pages"], default=None)
    return holder, copied, copyable - copied


def _is_a_jump(grower: Grower, measure: Measure, grown: float) -> bool:
    """Say whether an object has gained no items, and far more than the steady growth."""
    return grower.new_items <= 0 and grower.gain[measure] > 1.5 * grown


def _credit_unseen(growers: list[Grower], grown: float) -> Grower | None:
    """Give growth that no census saw to a holder that gathers objects of unknown size."""
    missing = grown - sum(grower.gain["bytes"] for grower in growers)
    least_graph = _TRACE_OF_A_GRAPH * grown if SAVED_TENSORS_ARE_VISIBLE else 1
    candidates = [
        grower
        for grower in growers
        if (grower.gain["opaque"] and (grower.new_items > 0 or grower.after.is_rough))
        or grower.gain["graph"] >= least_graph
    ]
    if missing < _MOST * grown or not candidates:
        return None
    top = max(candidates, key=lambda grower: (grower.gain["graph"], grower.gain["opaque"]))
    top.gain["bytes"] += round(missing)
    top.gain["graph"] += round(missing) if top.gain["graph"] else 0
    return top


def _cause_of(grower: Grower, measure: Measure) -> MemoryCause:
    if measure == "files":
        return "open_files"
    return "retained_graph" if grower.is_mostly_graph else "retained_objects"


def _cause_without_holder(
    rise: Rise, grown: float, before: Inspections, after: Inspections
) -> MemoryCause | None:
    gauge, in_workers = rise.gauge, rise.gauge is Gauge.PRIVATE
    if gauge.measure in ("files", "workers"):
        return "open_files" if gauge.measure == "files" else "retained_objects"
    if not (in_workers or gauge is Gauge.RESIDENT):
        return "native"

    def grew(level: Callable[[Inspection], int]) -> bool:
        changes = (level(after[pid]) - level(before[pid]) for pid in after if pid in before)
        return sum(changes) >= _MOST * grown

    if grew(lambda process: process.heap.used if process.heap else 0):
        return "native" if in_workers else None  # in the main process, `HELD` measures this
    if grew(lambda process: process.footprint.resident + process.footprint.shared):
        if not grew(lambda process: process.footprint.mapped):
            return None  # a preallocated buffer is filling
        in_holes = grew(lambda process: process.heap.free if process.heap else 0)
        return "fragmentation" if in_holes else "native"
    return "copy_on_write" if in_workers and grew(lambda process: process.copied) else None
