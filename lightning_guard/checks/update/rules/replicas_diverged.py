"""DDP's replicas hold different weights."""

from collections.abc import Iterator

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.findings.render import listed
from lightning_guard.observe.replicas import ReplicaGaps

_ROUNDING = 1e-5
"""Devices of different makes may round an update differently."""


@rule(on=ReplicaGaps)
def different_weights(seen: ReplicaGaps) -> Iterator[Diagnosis]:
    # Rounding would show in nearly every element, so a gap of 0 means an edit of a few.
    found = [
        (rank, name, gap)
        for rank, gaps in seen.gaps.items()
        for name, gap in gaps.items()
        if gap == 0 or gap > _ROUNDING
    ]
    if not found:
        return
    ranks, names, gaps = (list(dict.fromkeys(column)) for column in zip(*found, strict=True))
    weights, gap = seen.model.select(names), max(gaps)
    yield Diagnosis(
        "replicas_diverged",
        f"{weights} differ between rank 0 and rank {listed(ranks)}. DDP averages gradients and "
        "never compares weights, so the ranks train different models, and only rank zero's is "
        "saved.",
        "Make every edit of the weights on all ranks, with the same random numbers, or broadcast "
        "them afterwards, and step the optimizers and schedulers alike. If each rank is meant to "
        'have its own, `ignore=["replicas_diverged"]` declares it.',
        reason="different_weights",
        parameters=weights,
        facts={"Gap": f"Up to {gap:.2g} of the largest weight." if gap else "In a few elements."},
        evidence={"ranks": ranks, "largest_difference": gap},
    )
