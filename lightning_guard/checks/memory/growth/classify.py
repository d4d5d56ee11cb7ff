"""From two inspections of some processes, say what made a gauge rise between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lightning_guard.checks.memory.growth.trend import MB, PRIVATE, RESIDENT, Rise
from lightning_guard.checks.memory.holders import capacity
from lightning_guard.checks.memory.holders.capacity import Circumstances
from lightning_guard.checks.memory.holders.diff import (
    Grower,
    Holding,
    Measure,
    Reach,
    compare,
    merged,
)
from lightning_guard.checks.memory.sample.worker_channel import Inspection
from lightning_guard.checks.memory.verdict import MemoryCause
from lightning_guard.compat.autograd import SAVED_TENSORS_ARE_VISIBLE

Inspections = Mapping[int, Inspection]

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


class Explanation(NamedTuple):
    """A cause, or `None` where the growth is harmless.

    Attributes:
        held: The growth that holders without a bound account for.
        bounded: The growth in holders that will stop.
        share: The part of `held` that is the named holder's; `others` have the rest.
        reach: Of the search that found no holder.
    """

    cause: MemoryCause | None
    holder: Holding | None = None
    held: float = 0.0
    bounded: float = 0.0
    to_come: float | None = None
    unseen: bool = False
    bystander: Holding | None = None
    share: float = 1.0
    others: Sequence[Holding] = ()
    reach: Reach | None = None


def growers_between(before: Inspections, after: Inspections) -> list[Grower]:
    pairs = ((before[pid].census, after[pid].census) for pid in after if pid in before)
    return merged([grower for pair in pairs for grower in compare(*pair)])


def explain(
    rise: Rise,
    grown: float,
    before: Inspections,
    after: Inspections,
    circumstances: Callable[[Grower], Circumstances],
    appraised: Sequence[Grower] = (),
) -> Explanation:
    """Explain `grown`, the part of a rise that lies between two inspections.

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
        # A leak was growing before the first census too; a thing that has just appeared was not.
        is_new = (
            grower is not unseen
            and grower.before.total[measure] < _NEWLY_MADE * gain / grower.processes
        )
        if gain < _NOISE * grown or is_new:
            continue
        given = circumstances(grower)
        to_come = capacity.growth_to_come(grower, measure, given)
        if capacity.fits(grower, to_come, given):
            bounded += gain
        else:
            loose.append((grower, to_come))
    steady = [pair for pair in loose if not _is_a_jump(pair[0], measure, grown)]
    if sum(grower.gain[measure] for grower, _ in steady) >= _MOST * (grown - bounded):
        loose = steady
    held: float = sum(grower.gain[measure] for grower, _ in loose)
    matters = held / grown * rise.amount >= _MOST * rise.floor or not bounded
    if loose and matters and held >= _ENOUGH_TO_BLAME * (grown - bounded):
        top, to_come = loose[0]
        cause = _cause_of(top, measure)
        share = top.gain[measure] / held
        if top.after.is_rough and grown > bounded:  # the gauge knows the rate better
            held, share = grown - bounded, 1.0
        others = [g.after for g, _ in loose[1:] if g.gain[measure] >= _WORTH_NAMING * held]
        found = Explanation(cause, top.after, held, bounded, to_come, top is unseen)
        return found._replace(share=share, others=others if share < 1 else ())
    if bounded >= _MOST * grown:
        return Explanation(None, bounded=bounded)
    lengthening = [grower for grower in growers if grower.new_items > 0]
    bystander = max(lengthening, key=lambda grower: grower.new_items, default=None)
    return _without_holder(rise, grown - bounded, before, after)._replace(
        bounded=bounded, bystander=bystander.after if bystander else None
    )


def copied_container(process: Inspection) -> Holding | None:
    """Return the container of Python objects that a forked worker has the most to copy of."""
    containers = (holding for holding in process.census.values() if holding.count)
    largest = max(containers, key=lambda holding: holding.own["pages"], default=None)
    return (
        largest if process.copied and largest and largest.own["pages"] >= WORKER_OVERHEAD else None
    )


def copyable_bytes(process: Inspection) -> int:
    return sum(holding.own["pages"] for holding in process.census.values())


def copied_bytes(process: Inspection, private: int) -> int:
    """Return the private bytes of a worker that are neither its own work nor its parent's."""
    inherited = min(private - WORKER_OVERHEAD, process.copied) - process.allocated
    return max(min(inherited, copyable_bytes(process)), 0)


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
    in_graph = grower.gain["graph"] >= _MOST * (grower.gain["bytes"] + grower.gain["device"]) > 0
    return "retained_graph" if in_graph else "retained_objects"


def _without_holder(
    rise: Rise, grown: float, before: Inspections, after: Inspections
) -> Explanation:
    gauge = rise.gauge
    if gauge.measure in ("files", "workers"):
        return Explanation("open_files" if gauge.measure == "files" else "retained_objects")
    if gauge not in (RESIDENT, PRIVATE):
        return Explanation("native")

    def grew(level: Callable[[Inspection], int]) -> bool:
        changes = (level(after[pid]) - level(before[pid]) for pid in after if pid in before)
        return sum(changes) >= _MOST * grown

    if grew(lambda process: process.heap.used if process.heap else 0):
        return Explanation("native" if gauge is PRIVATE else None)  # or it is for HELD to judge
    if grew(lambda process: process.footprint.resident + process.footprint.shared):
        if not grew(lambda process: process.footprint.mapped):
            return Explanation(None)  # a preallocated buffer is filling
        in_holes = grew(lambda process: process.heap.free if process.heap else 0)
        return Explanation("fragmentation" if in_holes else "native")
    if gauge is PRIVATE and grew(lambda process: process.copied):
        readers = {pid: process for pid, process in after.items() if copied_container(process)}
        copyable = sum(map(copyable_bytes, readers.values()))
        if copyable >= LEAST_COPIED:
            workers = rise.readings[-1].workers
            copied = sum(
                copied_bytes(process, workers[pid].private) for pid, process in readers.items()
            )
            holder = copied_container(max(readers.values(), key=copyable_bytes))
            return Explanation("copy_on_write", holder, to_come=copyable - copied)
    return Explanation(None)
