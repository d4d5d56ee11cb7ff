"""Workers or ranks deliver the same data."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from math import comb
from typing import Any

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.findings.render import listed
from lightning_guard.observe.batches.monitor import BatchSource, Deliveries

_FEWEST_ROUNDS, _FEWEST_FOR_MEMBERS = 2, 4
_FEWEST_REPEATS, _LEAST_OVERLAP = 16, 0.2
_BY_CHANCE = 0.1

_SHARD = (
    "Give each its own part in `__iter__`, by `get_worker_info()` and the rank, for example with "
    "`islice(rows, rank * workers + worker_id, None, world_size * workers)`."
)
_SAMPLER = (
    "Leave `use_distributed_sampler=True`, or give each rank its own rows with a "
    "`DistributedSampler`; seed a sampler that draws at random with the rank."
)
_SEED = (
    "Make the generator in each worker, seeded with `get_worker_info().seed`, or draw from torch's "
    "own functions, with `seed_everything(seed, workers=True)`."
)
# By reason: what the workers or ranks do, and the fix.
_WORDS = {
    "same_batches": (
        "deliver the same batches, so {share:.0%} of an epoch is repeats.",
        "{divide}",
    ),
    "same_samples": (
        "deliver the same samples in different orders: {share:.0%} of those that were read are "
        "repeats.",
        '{divide} If each is meant to see all data, `ignore=["duplicate_samples"]` declares it.',
    ),
    "same_member": (
        "deliver the same values in `{member}`, batch for batch, so {share:.0%} of them are "
        "repeats.",
        f"If those are random: {_SEED} If they are data: {{divide}}",
    ),
    "same_generator": (
        "draw the same random numbers from `{generator}`, so {share:.0%} of an epoch's "
        "augmentation is repeats.",
        _SEED,
    ),
}


@rule(on=Deliveries)
def duplicate_samples(seen: Deliveries) -> Iterator[Diagnosis]:
    rounds = min(map(len, seen.batches.values()), default=0)
    if len(seen.batches) > 1 and rounds >= _FEWEST_ROUNDS and (found := _in_batches(seen, rounds)):
        yield found
    elif seen.shared_generators:
        generator, workers = next(iter(seen.shared_generators.items()))
        group = [BatchSource(0, worker) for worker in workers]
        share = (len(workers) - 1) / seen.workers
        yield _diagnosis(seen, "same_generator", [group], share, generator=generator)


def _in_batches(seen: Deliveries, rounds: int) -> Diagnosis | None:
    first = {source: batches[:rounds] for source, batches in seen.batches.items()}
    wholes = {source: [each.whole for each in batches] for source, batches in first.items()}
    if groups := _alike(wholes, max(rounds // 2, _FEWEST_ROUNDS)):
        return _diagnosis(seen, "same_batches", groups)
    if seen.has_passes and (found := _in_other_orders(seen)):
        return found
    if rounds < _FEWEST_FOR_MEMBERS or not (seen.is_stream or seen.is_shuffled):
        return None
    for place in next(iter(first.values()))[0].members:
        members = {s: [each.members.get(place) for each in batches] for s, batches in first.items()}
        of_one_source = next(iter(members.values()))
        if sum(each is None or each.is_smooth for each in of_one_source) > rounds / 2:
            continue
        # Samplers may balance labels in the same way on every rank.
        is_noisy = all(each and each.is_noisy for own in members.values() for each in own)
        if (is_noisy or seen.is_stream) and (groups := _alike(members, rounds)):
            return _diagnosis(seen, "same_member", groups, member=place)
    return None


def _alike(
    sequences: Mapping[BatchSource, Sequence[Hashable]], least_variety: int
) -> list[list[BatchSource]]:
    """Group the sources that go through the same values. Constant ones say nothing."""
    groups = defaultdict(list)
    for source, sequence in sequences.items():
        if len(set(sequence)) >= least_variety:
            groups[tuple(sequence)].append(source)
    return [sources for sources in groups.values() if len(sources) > 1]


def _in_other_orders(seen: Deliveries) -> Diagnosis | None:
    """Equal rows, and draws with replacement, repeat within a source as often as between two."""
    counts = {
        source: Counter(sample for each in found for sample in each.samples)
        for source, found in seen.batches.items()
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
    return _diagnosis(seen, "same_samples", [sources], repeated / everything.total())


def _diagnosis(
    seen: Deliveries, reason: str, groups: list[list[BatchSource]], share: float = 0, **named: Any
) -> Diagnosis:
    share = share or sum(len(group) - 1 for group in groups) / len(seen.batches)
    (what, fix), who = _WORDS[reason], "; ".join(map(_in_words, groups))
    repeating = [[source._asdict() for source in group] for group in groups]
    summary = f"{who.capitalize()} {what.format(share=share, **named)}"
    hint = fix.format(divide=_SHARD if seen.is_stream else _SAMPLER)
    evidence = {"repeating": repeating, "wasted_share": share, "is_stream": seen.is_stream}
    return Diagnosis("duplicate_samples", summary, hint, reason, evidence=evidence | named)


def _in_words(sources: Sequence[BatchSource]) -> str:
    """Name processes that repeat each other.

    >>> _in_words([BatchSource(0, 0), BatchSource(0, 1)])
    'workers 0, 1 of rank 0'
    """
    ranks, workers = (list(dict.fromkeys(column)) for column in zip(*sources, strict=True))
    of_ranks = f"rank{'s' * (len(ranks) > 1)} {listed(ranks)}"
    if workers == [None]:
        return of_ranks
    return f"worker{'s' * (len(workers) > 1)} {listed(workers)} of {of_ranks}"
