"""Inspect this process from the inside, whether it is the main process or a worker."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_guard.checks.memory.holders import containers
from lightning_guard.checks.memory.holders.census import CensusWalk, SearchLimits, Tier, kind_name
from lightning_guard.checks.memory.holders.diff import Census, Grower, Holding, Measure, Reach
from lightning_guard.compat import os_counters
from lightning_guard.compat.os_counters import Footprint, Heap

_MOST_APPRAISED = 12


class SearchPlan(NamedTuple):
    """Asks for a thorough search, which comes before any growth is reported as `native`.

    Attributes:
        lengths: By path, the length of each container at the first census.
        page_bytes: How much memory the search may touch while it sifts large containers.
    """

    lengths: Mapping[str, int]
    page_bytes: float


class Inspection(NamedTuple):
    """A census of one process, with that process's own counters.

    Attributes:
        appraised: The containers that have become longer, each measured by its newest item.
        sifted: The bytes that sifting has touched.
        copied: At most this many bytes are pages that a forked worker copied by touching them.
        allocated: The bytes that a worker has allocated since it started, or copied for us.
        is_profiled: A PyTorch profiler is recording.
    """

    census: Census
    reach: Reach
    footprint: Footprint
    heap: Heap | None
    appraised: Sequence[Grower]
    sifted: int
    copied: int = 0
    allocated: int = 0
    is_profiled: bool = False


Inspections = Mapping[int, Inspection]
"""By process id."""


def inspect_process(
    roots: Iterable[tuple[str, Any, Tier]],
    limits: SearchLimits,
    plan: SearchPlan | None,
    registries: Mapping[str, Any],
) -> Inspection:
    """Take a census. With a plan, also sift large containers and appraise the lengthened ones."""
    footprint, heap = os_counters.footprint(os.getpid()), os_counters.heap()
    roots, plan = list(roots), plan or SearchPlan({}, 0)
    walk = CensusWalk(limits, sift_bytes=plan.page_bytes)
    census = walk.take(roots)
    only_data = limits._replace(objects=(limits.objects[Tier.DATA] // 4, 0, 0, 0, 0))
    named = {**registries, **walk.named}
    new = {
        path: count
        for path, before in plan.lengths.items()
        if before and (count := containers.length(named.get(path)) - before) > 0
    }
    appraised: list[Grower] = []
    for path in sorted(new, key=lambda path: path not in census)[:_MOST_APPRAISED]:
        with suppress(Exception):  # another thread may be changing it
            shared = [named[path], *(root for _, root, _ in roots)]
            holding = census.get(path) or Holding(
                path, None, kind_name(named[path]), in_module=True
            )
            appraised += _appraise(holding, named[path], new[path], shared, only_data)
    return Inspection(census, walk.reach(), footprint, heap, appraised, walk.sifted_bytes)


def _appraise(
    holding: Holding, container: Any, new: int, shared: list[Any], limits: SearchLimits
) -> Iterator[Grower]:
    """Measure what the newest item keeps alive, apart from what it shares with the one before.

    A census gives up on many items of thousands of objects each, and cannot scale a sample of
    items whose parts refer to each other.
    """
    newest, older = containers.newest(container, 2)
    first = CensusWalk(limits, known=[*shared, newest])
    first.take([("item", older, Tier.DATA)])
    known = [each for each in first.seen.values() if each is not newest]
    item = CensusWalk(limits, known=known).take([("item", newest, Tier.DATA)]).get("item")
    if item is None:
        return

    def times(count: int) -> Counter[Measure]:
        return Counter({name: count * amount for name, amount in item.total.items()})

    def of(count: int) -> Holding:
        amounts = times(count)
        return replace(
            holding, count=count, items=item.kind, is_rough=True, own=amounts, total=amounts
        )

    count = containers.length(container)
    yield Grower(of(count - new), of(count), +times(new))
