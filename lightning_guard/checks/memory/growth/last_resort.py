"""What is tried before growth is called `native`."""

import math
from collections.abc import Mapping

from lightning_guard.checks.memory.growth.classify import Explanation, Looks
from lightning_guard.checks.memory.growth.trend import MB, Rise
from lightning_guard.checks.memory.holders.diff import Grower, Holding, Reach, merged
from lightning_guard.checks.memory.holders.labels import PROFILER
from lightning_guard.checks.memory.holders.thorough import Brief

_LEAST_SIFTED = 32 * MB
_WORTH_ANOTHER_LOOK = 0.3
_WILD = 3
"""An estimate that is this many times the growth has counted something that is shared."""


def is_called_for(explanation: Explanation, grown: float) -> bool:
    """Say whether a census has found nothing, or has scaled up an item that is not typical."""
    holder = explanation.holder
    is_wild = holder is not None and holder.sampled and explanation.held > 2 * grown
    return explanation.cause == "native" or is_wild


def brief(rise: Rise, before: Looks, registries: Mapping[str, int], room: float) -> Brief:
    """Let the search cost forked processes at most half of what the growth has just cost."""
    holdings = (holding for look in before.values() for holding in look.census.values())
    lengths = {**registries, **{each.path: each.count for each in holdings if each.count}}
    if not rise.readings[-1].workers:
        return Brief(lengths, math.inf)
    return Brief(lengths, min(max(rise.amount / 2, _LEAST_SIFTED), room / 10) / len(before))


def appraised(rise: Rise, grown: float, thorough: Looks) -> list[Grower]:
    growers = merged([grower for look in thorough.values() for grower in look.appraised])
    return [grower for grower in growers if grower.gain[rise.gauge.measure] <= _WILD * grown]


def sees_more(rise: Rise, ordinary: Looks, thorough: Looks) -> bool:
    """Say whether some container weighs so differently in a thorough look that it may be why."""
    measure = rise.gauge.measure
    for pid in ordinary.keys() & thorough.keys():
        for path, holding in thorough[pid].census.items():
            known = ordinary[pid].census.get(path) or Holding(path, None, holding.kind)
            missed = abs(holding.own[measure] - known.own[measure]) * len(thorough)
            is_opaque = measure == "bytes" and holding.is_rough
            if holding.count and missed >= _WORTH_ANOTHER_LOOK * rise.amount:
                return True
            if is_opaque and abs(holding.own["opaque"] - known.own["opaque"]) > known.own["opaque"]:
                return True
    return False


def profiler(rise: Rise, before: Looks, after: Looks) -> Explanation | None:
    """Blame a profiler that was recording at both looks. Only C++ knows how much it keeps."""
    is_recording = all(look.is_profiled for look in (*before.values(), *after.values()))
    if is_recording and rise.gauge.measure == "bytes":
        return Explanation("retained_objects", Holding(PROFILER, None, "a record of every op"))
    return None


def reach(looks: Looks) -> Reach:
    """Return that of the process in which the search saw least."""
    return min((look.reach for look in looks.values()), key=lambda each: each.objects)
