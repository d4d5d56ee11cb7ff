"""Decide whether a growing holder will stop by itself while there is still room."""

import re
from typing import NamedTuple

from lightning_guard.checks.memory.holders.diff import Grower, Measure

_LARGEST_USELESS_CACHE = 2e9
_LARGEST_KEPT_GRAPHS = 250e6


class Circumstances(NamedTuple):
    """What a bound is judged by.

    Attributes:
        room: What is left of the nearest limit, in the measure that grows.
        steps: Between the two censuses, in the phase that grows; `epochs` likewise.
        within_epoch: The growth was seen inside one epoch, so its end may yet undo it.
        steps_left: In the running epoch; `None` if it may be endless.
        passes: The complete passes over the data so far.
        samples: Of the growing phase's datasets, and `all_samples` of every phase's.
        emptied: Names that the user's hooks empty between epochs.
    """

    room: float
    steps: int
    epochs: int
    within_epoch: bool
    steps_left: int | None
    passes: int
    samples: int | None
    all_samples: int | None
    emptied: frozenset[str]


def growth_to_come(grower: Grower, measure: Measure, given: Circumstances) -> float | None:
    """Return how much more a holder can take before it stops, or `None` if nothing stops it."""
    after, gain = grower.after, grower.gain[measure]
    per_item = gain / grower.new_items if grower.new_items > 0 else 0.0
    bounds = []
    if after.capacity is not None and grower.before.capacity in (after.capacity, None):
        bounds.append(per_item * (after.capacity - (after.count or 0)))
    if after.filled:
        bounds.append(after.total[measure] * grower.processes * (1 / after.filled - 1))
    rest_of_epoch = gain / max(given.steps, 1) * (given.steps_left or 0)
    if _caches_a_dataset(grower, given):
        whole = per_item * max((given.all_samples or 0) - (after.count or 0), 0)
        bounds.append(min(whole, rest_of_epoch) if given.within_epoch else whole)
    if given.within_epoch and given.steps_left is not None and _lasts_an_epoch(grower, given):
        bounds.append(rest_of_epoch)
    return min(bounds, default=None)


def fits(grower: Grower, to_come: float | None, given: Circumstances) -> bool:
    if to_come is None:
        return False
    if grower.gain["graph"] >= 0.5 * (grower.gain["bytes"] + grower.gain["device"]) > 0:
        # Nobody means to keep graphs, so it is no excuse that the epoch's end will free them.
        return to_come + grower.after.total["graph"] <= min(0.25 * given.room, _LARGEST_KEPT_GRAPHS)
    never_hits = grower.after.hit_rate is not None and grower.after.hit_rate < 0.01
    if never_hits and not _caches_a_dataset(grower, given):
        # It buys nothing, so it may not take much, however large the machine.
        return to_come <= min(0.25 * given.room, _LARGEST_USELESS_CACHE)
    return to_come <= 0.9 * given.room


def _caches_a_dataset(grower: Grower, given: Circumstances) -> bool:
    """Say whether the entries seem to be one for each sample or file, which a finite set ends."""
    after, new = grower.after, grower.new_items
    if not (after.keyed and after.count and given.all_samples and new >= 4):
        return False
    one_a_step_or_fewer = new * grower.processes <= 1.1 * given.steps
    per_sample = not one_a_step_or_fewer or (given.steps_left is not None and _unbatched(given))
    if not (per_sample or after.in_dataset or after.hit_rate is not None):
        return False
    if given.within_epoch:
        return given.passes == 0 or after.count <= given.all_samples
    per_epoch = new / max(given.epochs, 1)
    slowing = per_epoch < 0.93 * after.count / max(given.passes, 1)
    barely_begun = per_epoch < 0.07 * (given.samples or 0)
    return after.count <= given.all_samples and (slowing or barely_begun)


def _unbatched(given: Circumstances) -> bool:
    return given.within_epoch and (given.steps_left or 0) + 1000 >= (given.samples or 0)


def _lasts_an_epoch(grower: Grower, given: Circumstances) -> bool:
    path = grower.after.path
    is_lightnings = path.startswith("trainer.") and "predictions" in path
    names = set(re.findall(r"\.(\w+)", path))
    return grower.after.in_metric or is_lightnings or bool(names & given.emptied)
