"""When a limit will be reached, counting every rank that shares it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lightning_guard.checks.memory.growth.curve import ChartPoint
from lightning_guard.checks.memory.verdict import Key, MemoryVerdict
from lightning_guard.compat.limits import Resource, Usage


class RankReport(NamedTuple):
    """What one rank tells the others.

    Attributes:
        point: Its latest reading.
        scopes: The limits that it shares with others.
        paces: Its growth per second, over each window of readings.
        patience: The training steps that may pass before the ranks next agree.
        growing: The keys of its verdicts whose growth goes on, at `rate` bytes of RAM a second.
    """

    host: str
    verdicts: Sequence[MemoryVerdict] = ()
    point: ChartPoint | None = None
    scopes: frozenset[str | None] = frozenset()
    paces: Mapping[str, Mapping[Resource, float]] = {}
    patience: int = 100
    growing: frozenset[Key] = frozenset()
    rate: float = 0.0
    has_judged: bool = False


class Forecast:
    """When a verdict's growth, with that of the other ranks on its machine, will reach one limit.

    Attributes:
        ranks: How many share the limit.
        levels_off: The growth ends by itself before it reaches the limit.
    """

    def __init__(self, verdict: MemoryVerdict, usage: Usage, others: Sequence[RankReport]) -> None:
        sharing = [each for each in others if usage.scope and usage.scope in each.scopes]
        # A `near_limit` has no window. Its rate is the limit's own, which counts every rank.
        theirs = (each.paces.get(verdict.window, {}).get(usage.resource, 0) for each in sharing)
        pace = verdict.per_second[usage.resource] + sum(theirs)
        per_epoch = verdict.seconds_per_epoch
        self.usage, self.ranks = usage, 1 + len(sharing)
        self.seconds_to_limit = usage.room / pace
        self.epochs_to_limit = self.seconds_to_limit / per_epoch if per_epoch else None
        to_come = None if usage.resource == "files" else verdict.to_come
        self.levels_off = to_come is not None and to_come * self.ranks < usage.room - usage.doubt
        self.finishes_first = self.levels_off or finishes_first(usage, pace, verdict.seconds_left)


def reports_for_each_rank(reports: list[RankReport]) -> list[tuple[list[RankReport], int]]:
    """Return for each rank the reports that it needs, and the place of its own among them.

    While no rank has a verdict, each other machine matters only for its patience and whether it
    has judged, so one report stands for them all.
    """
    if any(report.verdicts for report in reports):
        return [(reports, rank) for rank in range(len(reports))]
    patience = min(report.patience for report in reports)
    undecided = {report.host for report in reports if not report.has_judged}
    machines: dict[str, list[RankReport]] = {}
    places = []
    for report in reports:
        if report.host not in machines:
            elsewhere = RankReport("", patience=patience, has_judged=undecided <= {report.host})
            machines[report.host] = [elsewhere]
        places.append((machine := machines[report.host], len(machine)))
        machine.append(report)
    return places


def neighbours(reports: Sequence[RankReport], rank: int) -> list[RankReport]:
    """Return the reports of the other ranks on a rank's machine."""
    return [each for n, each in enumerate(reports) if n != rank and each.host == reports[rank].host]


def forecasts(verdict: MemoryVerdict, others: Sequence[RankReport]) -> list[Forecast]:
    """Return a forecast for each limit that is being used up, the soonest first."""
    pressed = (usage for usage in verdict.usages if verdict.per_second.get(usage.resource, 0) > 0)
    found = (Forecast(verdict, usage, others) for usage in pressed)
    return sorted(found, key=lambda forecast: (forecast.levels_off, forecast.seconds_to_limit))


def finishes_first(usage: Usage, per_second: float, seconds_left: float | None) -> bool | None:
    """Say whether the run ends before it reaches a limit, or return `None` if we cannot tell."""
    if seconds_left is None:
        return None
    spare = usage.room - per_second * seconds_left
    return None if 0 < spare <= usage.doubt else spare > 0
