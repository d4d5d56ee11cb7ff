"""The search that comes before we say that no Python object accounts for some growth."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from lightning_guard.checks.memory.holders import containers
from lightning_guard.checks.memory.holders.census import CensusWalk, SearchLimits, Tier, kind_name
from lightning_guard.checks.memory.holders.diff import Census, Grower, Holding, Measure, Reach

_MOST_APPRAISED = 12


class SearchPlan(NamedTuple):
    """What a thorough search is told.

    Attributes:
        lengths: Of containers at the first census, by path.
        page_bytes: How much memory it may touch while it sifts large containers.
    """

    lengths: Mapping[str, int]
    page_bytes: float


class SearchResult(NamedTuple):
    """What it found.

    Attributes:
        appraised: The containers that have lengthened, each weighed by its newest item.
        page_bytes: The memory that sifting has touched.
    """

    census: Census
    reach: Reach
    appraised: list[Grower]
    page_bytes: int


def search(
    roots: Iterable[tuple[str, Any, Tier]],
    limits: SearchLimits,
    plan: SearchPlan,
    registries: Mapping[str, Any],
) -> SearchResult:
    """Take a census that sifts large containers, and appraise those that have lengthened."""
    roots = list(roots)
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
    return SearchResult(census, walk.reach(), appraised, walk.sifted_bytes)


def _appraise(
    holding: Holding, container: Any, new: int, shared: list[Any], limits: SearchLimits
) -> Iterator[Grower]:
    """Weigh what the newest item has that the one before it has not.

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
