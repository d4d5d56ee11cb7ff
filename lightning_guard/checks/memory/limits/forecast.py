"""When a limit will be reached, counting every rank that shares it."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_guard.checks.memory.verdict import Key, MemoryVerdict
from lightning_guard.compat.limits import Resource, Usage


class RankReport(NamedTuple):
    """What one rank tells the others.

    Attributes:
        scopes: The shared limits that bind it.
        paces: Its growth per second, by window.
        patience: The training steps that may pass before the ranks next agree.
        growing: Its verdicts whose growth goes on, and `rate` their present bytes of RAM a second.
    """

    host: str
    verdicts: Sequence[MemoryVerdict] = ()
    main: int = 0
    workers: int = 0
    allocated: int = 0
    scopes: frozenset[str | None] = frozenset()
    paces: dict[str, dict[Resource, float]] | None = None
    patience: int = 100
    growing: frozenset[Key] = frozenset()
    rate: float = 0.0
    has_judged: bool = False


class Forecast(NamedTuple):
    """The first limit that steady growth will reach.

    Attributes:
        levels_off: The growth ends by itself before that.
    """

    usage: Usage
    per_second: float
    ranks: int
    seconds_to_limit: float
    epochs_to_limit: float | None
    finishes_first: bool | None
    levels_off: bool


def reports_for_each_rank(shares: list[RankReport]) -> list[tuple[list[RankReport], int]]:
    """Return for each rank the shares that it needs, and the place of its own among them.

    While no rank has a verdict, each other machine matters only for its patience and whether it
    has judged, so one share speaks for them all.
    """
    if any(share.verdicts for share in shares):
        return [(shares, rank) for rank in range(len(shares))]
    patience = min(share.patience for share in shares)
    undecided = {share.host for share in shares if not share.has_judged}
    machines: dict[str, list[RankReport]] = {}
    places = []
    for share in shares:
        if share.host not in machines:
            elsewhere = RankReport("", patience=patience, has_judged=undecided <= {share.host})
            machines[share.host] = [elsewhere]
        places.append((machine := machines[share.host], len(machine)))
        machine.append(share)
    return places


def neighbours(shares: Sequence[RankReport], rank: int) -> list[RankReport]:
    """Return the shares of the other ranks on a rank's machine."""
    return [each for n, each in enumerate(shares) if n != rank and each.host == shares[rank].host]


def forecasts(verdict: MemoryVerdict, others: Sequence[RankReport]) -> list[Forecast]:
    """Return a forecast for each limit that is being used up, the soonest first.

    Args:
        others: The other ranks on the same machine.
    """
    pressed = (usage for usage in verdict.usages if verdict.per_second.get(usage.resource, 0) > 0)
    found = (_forecast(verdict, usage, others) for usage in pressed)
    return sorted(found, key=lambda forecast: (forecast.levels_off, forecast.seconds_to_limit))


def finishes_first(usage: Usage, per_second: float, seconds_left: float | None) -> bool | None:
    """Say whether the run ends before it reaches a limit, or return `None` if we cannot tell."""
    if seconds_left is None:
        return None
    spare = usage.room - per_second * seconds_left
    return None if 0 < spare <= usage.doubt else spare > 0


def _forecast(verdict: MemoryVerdict, usage: Usage, others: Sequence[RankReport]) -> Forecast:
    sharing = [each for each in others if usage.scope and usage.scope in each.scopes]
    # A limit's own readings, behind `near_limit`, have no window and count everyone already.
    theirs = ((each.paces or {}).get(verdict.window or "", {}) for each in sharing)
    pace = verdict.per_second[usage.resource] + sum(each.get(usage.resource, 0) for each in theirs)
    ranks, seconds = 1 + len(sharing), usage.room / pace
    is_bounded = verdict.to_come is not None and usage.resource != "files"
    levels_off = is_bounded and (verdict.to_come or 0) * ranks < usage.room - usage.doubt
    return Forecast(
        usage=usage,
        per_second=pace,
        ranks=ranks,
        seconds_to_limit=seconds,
        epochs_to_limit=seconds / verdict.seconds_per_epoch if verdict.seconds_per_epoch else None,
        finishes_first=levels_off or finishes_first(usage, pace, verdict.seconds_left),
        levels_off=levels_off,
    )
