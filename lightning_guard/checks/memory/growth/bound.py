"""Decide whether a growing holder will stop by itself while there is still room."""

import re

from lightning_guard.checks.memory.growth.trend import Rise
from lightning_guard.checks.memory.holders.diff import Grower
from lightning_guard.checks.memory.holders.emptying import emptied_between_epochs
from lightning_guard.checks.memory.sample.process_tree import Moment
from lightning_guard.checks.memory.sample.surroundings import MemoryContext
from lightning_guard.findings.fields import Phase

_LARGEST_USELESS_CACHE = 2e9
_LARGEST_KEPT_GRAPHS = 250e6


class Bound:
    """What will stop one holder's growth.

    Args:
        since: When the first of the two censuses was taken.
        phase: The phase in which the holder grows.

    Attributes:
        to_come: How much more the holder can take before it stops, or `None` if nothing stops it.
    """

    def __init__(
        self, grower: Grower, rise: Rise, since: Moment, phase: Phase, context: MemoryContext
    ) -> None:
        self._grower, self._rise, self._phase, self._context = grower, rise, phase, context
        trend, host = rise.trend, context.host
        self._within_epoch = trend.unit == "step"  # then the epoch's end may yet free it
        self._passed = rise.last.when.since(since)
        done, length = trend.position(rise.last) - trend.origin, host.epoch_length(trend.phase)
        # An epoch of unknown length that is expected to end is taken to be halfway.
        guess = done if host.expects_an_end(trend.phase) else None
        self._steps_left = max(length - done, 0) if length else guess
        self.to_come = self._growth_to_come()

    @property
    def fits(self) -> bool:
        """Whether the growth stops in time, and so need not be reported."""
        if self.to_come is None:
            return False
        after, measure = self._grower.after, self._rise.gauge.measure
        room = self._context.room(measure if measure in ("files", "device") else "memory")
        if self._grower.is_mostly_graph:
            # Nobody means to keep graphs, so it is no excuse that the epoch's end will free them.
            return self.to_come + self._graphs_kept <= min(0.25 * room, _LARGEST_KEPT_GRAPHS)
        if after.hit_rate is not None and after.hit_rate < 0.01 and not self._caches_a_dataset():
            # A cache that never hits is of no use, so it may take little even of a large machine.
            return self.to_come <= min(0.25 * room, _LARGEST_USELESS_CACHE)
        return self.to_come <= 0.9 * room

    @property
    def _graphs_kept(self) -> float:
        """Torch 2.6 hides a graph's size from a census, so the latest items stand for them all."""
        grower = self._grower
        per_item = grower.per_item(grower.gain["graph"])
        return max(grower.after.total["graph"], per_item * (grower.after.count or 0))

    def _growth_to_come(self) -> float | None:
        grower, measure = self._grower, self._rise.gauge.measure
        after, gain = grower.after, grower.gain[measure]
        per_item = grower.per_item(gain)
        bounds = []
        if after.capacity is not None and grower.before.capacity in (after.capacity, None):
            bounds.append(per_item * (after.capacity - (after.count or 0)))
        if after.filled:
            bounds.append(after.total[measure] * grower.processes * (1 / after.filled - 1))
        rest_of_epoch = gain / max(self._passed.steps[self._phase], 1) * (self._steps_left or 0)
        if self._caches_a_dataset():
            whole = per_item * max(self._context.loaders.samples() - (after.count or 0), 0)
            bounds.append(min(whole, rest_of_epoch) if self._within_epoch else whole)
        if self._within_epoch and self._steps_left is not None and self._lasts_an_epoch():
            bounds.append(rest_of_epoch)
        return min(bounds, default=None)

    def _caches_a_dataset(self) -> bool:
        """Say whether it seems to keep an entry for each sample or file of a finite dataset."""
        after, new, loaders = self._grower.after, self._grower.new_items, self._context.loaders
        samples, all_samples = loaders.samples(self._phase), loaders.samples()
        if not (after.keyed and after.count and all_samples and new >= 4):
            return False
        several_a_step = new * self._grower.processes > 1.1 * self._passed.steps[self._phase]
        left = self._steps_left
        is_unbatched = self._within_epoch and left is not None and left + 1000 >= samples
        if not (several_a_step or is_unbatched or after.in_dataset or after.hit_rate is not None):
            return False
        passes = self._rise.last.when.epochs[self._rise.trend.phase]
        if self._within_epoch:
            return passes == 0 or after.count <= all_samples
        per_epoch = new / max(self._passed.epochs[self._rise.trend.phase], 1)
        is_slowing = per_epoch < 0.93 * after.count / max(passes, 1)
        has_barely_begun = per_epoch < 0.07 * samples
        return after.count <= all_samples and (is_slowing or has_barely_begun)

    def _lasts_an_epoch(self) -> bool:
        """Say whether a metric, Lightning or one of the user's epoch hooks will empty it."""
        after, objects = self._grower.after, self._context.host.users_objects()
        if after.in_metric or (after.path.startswith("trainer.") and "predictions" in after.path):
            return True
        emptied = emptied_between_epochs(each for name, each in objects if name != "datamodule")
        return not emptied.isdisjoint(re.findall(r"\.(\w+)", after.path))
