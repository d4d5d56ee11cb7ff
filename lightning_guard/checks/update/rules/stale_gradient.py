"""An update applies gradients that were not made for it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.findings.render import listed
from lightning_guard.observe.backward_passes import BackwardLog, BackwardPass, Events

_SIGHTINGS = 2
"""A single stale update may be the change from one stage of training to the next."""


class _Stale(NamedTuple):
    """An update with only its stale gradients, and the passes that have made them so."""

    reason: str
    optimizer: int
    names: list[str]
    passes: set[BackwardPass]


@rule(on=BackwardLog)
def stale_gradient(log: BackwardLog) -> Iterator[Diagnosis]:
    found = list(_stale_updates(log.events))
    latest = {stale[:2]: stale for stale in found}
    sightings = Counter(stale[:2] for stale in found and [*found, *_stale_updates(log.earlier)])
    for (reason, optimizer), stale in latest.items():
        is_implied = reason == "other_optimizer" and ("earlier_update", optimizer) in latest
        if sightings[reason, optimizer] < _SIGHTINGS or is_implied:
            continue
        weights = log.model.select(stale.names)
        others = sorted({owner for each in stale.passes for owner in each.owners})
        if reason == "earlier_update":
            summary = (
                f"{weights} are updated with gradients that still hold those of earlier updates."
            )
            hint = (
                f"Call `zero_grad()` on optimizer {optimizer} after each `step()`; Lightning does "
                "so only in automatic optimization. To accumulate on purpose, step as seldom as "
                "you clear."
            )
        else:
            summary = (
                f"{weights} are updated by optimizer {optimizer} with gradients that also hold "
                f"those of the loss for optimizer {listed(others)}."
            )
            hint = (
                "Call `zero_grad()` just before this optimizer's own backward pass, or keep the "
                "other loss from these parameters with `toggle_optimizer` or `.detach()`. If both "
                'losses are meant to train them, `ignore=["stale_gradient"]` declares it.'
            )
        evidence = {"optimizer": optimizer, "stale_passes": len(stale.passes), "made_for": others}
        yield Diagnosis(
            "stale_gradient", summary, hint, reason, parameters=weights, evidence=evidence
        )


def _stale_updates(events: Events) -> Iterator[_Stale]:
    held: dict[str, list[BackwardPass]] = {}
    passes: list[BackwardPass] = []
    applied: dict[int, set[BackwardPass]] = {}
    for event in events:
        if isinstance(event, BackwardPass):
            held = {name: each for name, each in held.items() if name in event.kept}
            for name in event.touched:
                held.setdefault(name, []).append(event)
            passes.append(event)
            continue
        earlier, own = applied.get(event.optimizer, set()), {event.optimizer}
        if passes[-1] in earlier:  # a second step on the same gradient, or on one that was set
            continue
        applied[event.optimizer] = set(passes)
        # A trunk that steps together with a head has no loss of its own, and takes every head's.
        has_own_loss = passes[-1].owners == own
        foreign = {
            each for each in passes if has_own_loss and each.owners and not own & each.owners
        }
        for reason, stale in ("earlier_update", earlier), ("other_optimizer", foreign):
            if names := [name for name in event.names if not stale.isdisjoint(held.get(name, ()))]:
                yield _Stale(reason, event.optimizer, names, stale.intersection(held[names[0]]))
