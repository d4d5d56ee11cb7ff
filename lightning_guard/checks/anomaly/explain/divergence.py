"""Tell weights that have run away from a loss that rises for a reason.

The step is rerun with each parameter scaled back to the size that it had before the climb. Where
the objective or the data has changed, that does not bring the loss down.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from lightning_guard.checks.anomaly.detect.climb import Climb
from lightning_guard.checks.anomaly.detect.curve import RUNAWAY_FACTOR, STEPS_HIGH, Point
from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import Diverged, Fault
from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.budget import SHARE_FOR_COPIES, free_on
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.findings.finding import Position

SHARE_LEFT = 0.1
"""Of the loss's rise, once the weights are scaled back."""
MUCH_GROWTH = 3.0
"""Of all weights together. Healthy training takes far longer for that than a climb lasts."""
GROWTH_AT_ONCE = 1000.0
"""Makes a NaN suspect although no loss before it was high."""

_NOTICEABLE_GROWTH = 1.5
_POINTS_SHOWN = 6

Norms = dict[str, float]
Experiment = Callable[[dict[str, float]], float | None]
"""Takes factors by parameter, and returns the step's loss with them, if it can be rerun."""


def explain_climb(
    climb: Climb, host: Host, ranks: Ranks, step: int, experiment: Experiment, has_ended: bool
) -> Diverged | None:
    """Diagnose a loss that is high or `has_ended` in a NaN, if the weights are why. Collective."""
    curve = climb.curve
    if not (curve.points and climb.weighings):
        return None
    foot, last = curve.points[curve.foot()], curve.points[-1]
    earlier = [each for each in climb.weighings if each.step <= foot.step] or [climb.weighings[0]]
    before = {name: norm for each in earlier for name, norm in each.norms(host.module).items()}
    now = climb.weigh(step).norms(host.module)
    onset = climb.onset.norms(host.module) if climb.onset and curve.streak else before
    later = [each.norms(host.module) for each in climb.weighings if each.step > foot.step]
    before, onset, later = ranks.first((before, onset, [*later, now]))  # shards differ
    growth = _growth(before, now := later[-1])
    if any(map(math.isnan, now.values())) or not (curve.streak or growth > GROWTH_AT_ONCE):
        return None

    # The weighing before the climb may be old, and then some of the growth since is healthy.
    reference = before if growth > MUCH_GROWTH else onset
    factors = {name: old / now[name] for name, old in reference.items() if now.get(name, 0) > old}
    scaled_back = experiment(factors) if factors else None
    rise = last.loss - curve.start if curve.streak else math.inf
    if scaled_back is None and growth <= MUCH_GROWTH:
        return None
    if scaled_back is not None and not scaled_back - curve.start < SHARE_LEFT * rise:
        return None

    first_high = curve.points[-min(curve.streak or 1, len(curve.points))]
    is_leap = first_high.loss > RUNAWAY_FACTOR * max(abs(curve.start), abs(foot.loss))
    is_sudden = is_leap and _growth(before, onset) < _NOTICEABLE_GROWTH
    return Diverged(
        foot=foot,
        course=_course(curve.points, foot),
        schedulers=[type(s).__name__ for s in host.schedulers if s.optimizer is climb.optimizer],
        first_to_grow=_first_to_grow(before, later),
        scaled_back=scaled_back,
        leap_at=first_high.step if is_sudden and first_high.step - foot.step <= 2 else None,
        learning_rate=float(climb.optimizer.param_groups[0].get("lr") or 0),
        has_ended=has_ended,
    )


def loss_when_scaled(rerun: Rerun[Observation], factors: dict[str, float], loss: float) -> float:
    """Return a step's loss with scaled weights; of several, the one that was nearest `loss`."""
    size = sum(p.nbytes for name, p in rerun.module.named_parameters() if name in factors)
    if rerun.record.step.is_sharded or size > SHARE_FOR_COPIES * free_on(rerun.record.device):
        raise CannotRerun("the weights cannot be copied")
    place = -1
    if rerun.record.step.updates_itself:
        gaps = [abs(each - loss) if math.isfinite(each) else -1 for each in rerun.run().losses]
        place = gaps.index(min(gaps)) if gaps else -1
    rerun.options.factors = factors
    seen = rerun.run()
    losses = [] if seen.sinks else seen.losses[place:]
    return losses[0] if losses else math.inf


def divergence_fault(position: Position, diverged: Diverged) -> Fault:
    module = diverged.first_to_grow and diverged.first_to_grow[0]
    fault = Fault(position, "divergence", "optimizer", diverged, module=module)
    return fault if diverged.has_ended else replace(fault, severity="warning")


def has_left_the_weights_alone(climb: Climb, module: nn.Module, step: int) -> bool:
    """Say whether the update before a leap was as ordinary as those before it."""
    if len(points := climb.curve.points[-STEPS_HIGH:-1]) < 2:
        return False
    *earlier, last = points
    if last.learning_rate is None:
        return False
    rate, losses = earlier[-1].learning_rate or 0, [abs(point.loss) for point in earlier]
    weighed = [each for each in climb.weighings if each.step < step]
    growth = (
        _growth(weighed[-1].norms(module), climb.weigh(step).norms(module)) if weighed else math.inf
    )
    is_flat = last.learning_rate <= _NOTICEABLE_GROWTH * rate and abs(
        last.loss
    ) <= _NOTICEABLE_GROWTH * max(losses)
    return is_flat and growth < _NOTICEABLE_GROWTH


def continued(climb: Climb, diverged: Diverged) -> Diverged:
    """Bring an earlier diagnosis up to the NaN that has ended the climb."""
    return diverged._replace(
        course=_course(climb.curve.points, diverged.foot),
        learning_rate=float(climb.optimizer.param_groups[0].get("lr") or 0),
        scaled_back=None,
        has_ended=True,
    )


def _growth(before: Norms, after: Norms) -> float:
    names = before.keys() & after.keys()
    old, new = (math.hypot(*(norms[name] for name in names)) for norms in (before, after))
    return new / old if old else 1.0


def _first_to_grow(before: Norms, later: list[Norms]) -> tuple[str, float] | None:
    """Return the module that is ahead when any has first grown, and its growth by the end."""
    modules: dict[str, Norms] = defaultdict(dict)
    for name, norm in before.items():
        modules[name.rpartition(".")[0]][name] = norm
    for norms in later if modules else ():
        module = max(modules, key=lambda each: _growth(modules[each], norms))
        if _growth(modules[module], norms) >= _NOTICEABLE_GROWTH or norms is later[-1]:
            return module, _growth(modules[module], later[-1])
    return None


def _course(points: list[Point], foot: Point) -> list[Point]:
    """Return the first point, and some from the foot on: more of them towards the end."""
    climbing = [foot, *(point for point in points if point.step > foot.step)]
    span, most = len(climbing) - 1, _POINTS_SHOWN - 1
    places = {round(span * (1 - (1 - n / most) ** 2)) for n in range(_POINTS_SHOWN)}
    return list(dict.fromkeys([points[0], *(climbing[n] for n in sorted(places))]))
