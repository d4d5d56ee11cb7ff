"""Compare what each worker of each rank has delivered."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from math import comb
from typing import NamedTuple

from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.observe.batches.fingerprints import Fingerprints

_FEWEST_ROUNDS, _FEWEST_FOR_MEMBERS = 2, 4
_FEWEST_REPEATS, _LEAST_OVERLAP = 16, 0.2
_BY_CHANCE = 0.1


class Source(NamedTuple):
    """A process that loads batches. `worker` is `None` where a sampler speaks for all of them."""

    rank: int
    worker: int | None


class Loading(NamedTuple):
    """How a loader gets its samples.

    Attributes:
        is_stream: Its dataset is iterable.
        is_shuffled: Neighbouring rows, which may have members in common, do not travel together.
        has_passes: It goes through its data once an epoch, and does not draw from it for ever.
    """

    is_stream: bool
    is_shuffled: bool
    has_passes: bool


def repeats(delivered: Mapping[Source, list[Fingerprints]], loading: Loading) -> Verdict | None:
    rounds = min(map(len, delivered.values()), default=0)
    if len(delivered) < 2 or rounds < _FEWEST_ROUNDS:
        return None
    wholes = {
        source: [each.whole for each in found[:rounds]] for source, found in delivered.items()
    }
    if groups := _alike(wholes, max(rounds // 2, _FEWEST_ROUNDS)):
        return Verdict(Reason.SAME_BATCHES, figures=_figures(groups, len(delivered)))
    if loading.has_passes and (verdict := _in_other_orders(delivered)):
        return verdict
    if rounds < _FEWEST_FOR_MEMBERS or not (loading.is_stream or loading.is_shuffled):
        return None
    for place in next(iter(delivered.values()))[0].members:
        members = {
            s: [each.members.get(place) for each in found[:rounds]]
            for s, found in delivered.items()
        }
        own = next(iter(members.values()))
        if sum(each is None or each.is_smooth for each in own) > rounds / 2:
            continue
        # Samplers may balance labels in the same way on every rank.
        is_noisy = all(each and each.is_noisy for found in members.values() for each in found)
        if (is_noisy or loading.is_stream) and (groups := _alike(members, rounds)):
            figures = _figures(groups, len(delivered)) | {"member": place}
            return Verdict(Reason.SAME_MEMBER, figures=figures)
    return None


def _alike(
    sequences: Mapping[Source, Sequence[Hashable]], least_variety: int
) -> list[list[Source]]:
    """Group the sources that go through the same values. Constant ones say nothing."""
    groups = defaultdict(list)
    for source, sequence in sequences.items():
        if len(set(sequence)) >= least_variety:
            groups[tuple(sequence)].append(source)
    return [sources for sources in groups.values() if len(sources) > 1]


def _in_other_orders(delivered: Mapping[Source, list[Fingerprints]]) -> Verdict | None:
    """Equal rows, and draws with replacement, repeat within a source as often as between two."""
    counts = {
        source: Counter(sample for each in found for sample in each.samples)
        for source, found in delivered.items()
    }
    everything = sum(counts.values(), Counter())
    within = sum(comb(n, 2) for each in counts.values() for n in each.values())
    between = sum(comb(n, 2) for n in everything.values()) - within
    repeated = everything.total() - len(everything)
    pairs_within = sum(comb(each.total(), 2) for each in counts.values())
    pairs_between = comb(everything.total(), 2) - pairs_within
    if repeated < max(_FEWEST_REPEATS, _LEAST_OVERLAP * everything.total()):
        return None
    if within * pairs_between > _BY_CHANCE * between * pairs_within:
        return None
    sources = [s for s, own in counts.items() if any(everything[key] > n for key, n in own.items())]
    figures = _figures([sources], len(delivered)) | {"wasted_share": repeated / everything.total()}
    return Verdict(Reason.SAME_SAMPLES, figures=figures)


def _figures(groups: list[list[Source]], count: int) -> dict[str, object]:
    return {
        "repeating": [[source._asdict() for source in group] for group in groups],
        "wasted_share": sum(len(group) - 1 for group in groups) / count,
    }
