"""Tell weights that have run away from a loss that rises for a reason.

The step is rerun with each parameter scaled back to the size that it had before the rise. Where
the objective or the data has changed, that does not bring the loss down.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

from lightning_guard.checks.anomaly.detect.loss_history import (
    RUNAWAY_FACTOR,
    STEPS_HIGH,
    Diverged,
    LossHistory,
    LossPoint,
)
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.hints import hint_for
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.budget import SHARE_FOR_COPIES, free_on
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import listed

SHARE_LEFT = 0.1
"""At most this share of the loss's rise may remain once the weights are scaled back."""
MUCH_GROWTH = 3.0
"""Healthy training takes far longer to grow all weights by this factor than such a rise lasts."""
GROWTH_AT_ONCE = 1000.0
"""After this much growth, a NaN may be divergence although no loss before it was high."""

_NOTICEABLE_GROWTH = 1.5
_POINTS_SHOWN = 6

NormsByName = dict[str, float]


def explain_rise(
    explainer: Explainer, record: StepRecord, options: RerunOptions, history: LossHistory
) -> Diverged | None:
    """Diagnose a loss that is high or has ended in NaN, if the weights are why. A collective."""
    curve, ranks, step = history.curve, explainer.ranks, record.position["global_step"] or 0
    if not (curve.points and history.weight_norms):
        return None
    start_of_rise, last = curve.points[curve.start_of_rise()], curve.points[-1]
    measured = [(each.step, history.named(each)) for each in history.weight_norms]
    earlier = [norms for at, norms in measured if at <= start_of_rise.step] or [measured[0][1]]
    later = [norms for at, norms in measured if at > start_of_rise.step]
    before = {name: norm for norms in earlier for name, norm in norms.items()}
    now = history.named(history.measure_weights(step))
    onset = history.named(history.onset) if history.onset and curve.streak else before
    before, onset, later = ranks.first((before, onset, [*later, now]))  # shards differ
    growth = _growth(before, now := later[-1])
    if any(map(math.isnan, now.values())) or not (curve.streak or growth > GROWTH_AT_ONCE):
        return None

    # Any shrinking lowers a loss that is only just high, so that alone would prove nothing.
    if curve.has_relapsed and growth < _NOTICEABLE_GROWTH:
        return None
    # The measurement before the rise may be old, and then some of the growth since is healthy.
    reference = before if growth > MUCH_GROWTH else onset
    factors = {name: old / now[name] for name, old in reference.items() if now.get(name, 0) > old}
    scaled_back = None
    if factors:
        experiment = partial(_loss_when_scaled, factors, last.loss)
        losses = ranks.gather(explainer.attempt(experiment, record, replace(options), ranks))
        numbers = [each for each in losses if not isinstance(each, str)]
        scaled_back = max(numbers) if len(numbers) == len(losses) else None
    rise = last.loss - curve.start if curve.streak else math.inf
    if scaled_back is None and growth <= MUCH_GROWTH:
        return None
    if scaled_back is not None and not scaled_back - curve.start < SHARE_LEFT * rise:
        return None

    first_high = curve.points[-min(curve.streak or 1, len(curve.points))]
    is_leap = first_high.loss > RUNAWAY_FACTOR * max(abs(curve.start), abs(start_of_rise.loss))
    is_sudden = is_leap and _growth(before, onset) < _NOTICEABLE_GROWTH
    leap_at = first_high.step if is_sudden and first_high.step - start_of_rise.step <= 2 else None
    return Diverged(start_of_rise, _first_to_grow(before, later), scaled_back, leap_at)


def _loss_when_scaled(factors: dict[str, float], loss: float, rerun: Rerun[Observation]) -> float:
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


def divergence_fault(
    position: Position, history: LossHistory, diverged: Diverged, *, has_ended: bool
) -> Fault:
    """Put a divergence into words, as it stands now. It `has_ended` if the step is not finite."""
    start, course = diverged.start_of_rise, _course(history.curve.points, diverged.start_of_rise)
    began, last = f"from {start.loss:.3g} at global step {start.step}", course[-1]
    summary = f"Training is diverging: the loss has climbed {began} to {last.loss:.3g}."
    if has_ended:
        by_way_of = f" to {last.loss:.3g}, and then" * (last != start)
        summary = f"Training has diverged: the loss went {began}{by_way_of} to NaN or Inf."
    now = float(history.optimizer.param_groups[0].get("lr") or 0)
    rate = now if start.learning_rate is None else start.learning_rate
    rates = f"is {now:.3g}"
    if rate != now:
        rates = f"was {rate:.3g} when the rise began, and {rates} now"
    schedulers = history.schedulers
    schedule = f"set by {listed(schedulers)}" if schedulers else "with no scheduler"
    facts, hint = {"Rate": f"The learning rate {rates}, {schedule}."}, hint_for("divergence")
    module, growth = diverged.first_to_grow or (None, 0)
    if diverged.first_to_grow:
        facts["Grew"] = f"The weights of {module or 'the model itself'} grew first"
        facts["Grew"] += "." if has_ended else f", to {growth:.3g} times their size."
    if diverged.scaled_back is not None:
        loss = f"this batch's loss is {diverged.scaled_back:.3g}"
        facts["Verdict"] = f"With the weights scaled back to their earlier size, {loss}."
    if diverged.leap_at is not None:
        leap = f"The loss leapt at global step {diverged.leap_at}, before the weights had grown"
        hint = f"{leap}: look at that batch too. {hint}"
    table = [point._asdict() for point in course]
    return Fault(
        "divergence",
        summary,
        hint,
        severity="error" if has_ended else "warning",
        facts=facts,
        evidence={"since_step": start.step, "learning_rate": rate, "table": table},
        fields={"module": module},
        position=position,
        stage="optimizer",
        began_at=-1,  # weights are unstable for a while before the loss shows it
        episode=(start.step, has_ended),
    )


def has_left_the_weights_alone(history: LossHistory, step: int) -> bool:
    """Say whether the update before a leap was as ordinary as those before it."""
    points = history.curve.points[-STEPS_HIGH:-1]
    measured = [each for each in history.weight_norms if each.step < step]
    if len(points) < 2 or not measured or (rate := points[-1].learning_rate) is None:
        return False
    *earlier, last = points
    growth = _growth(history.named(measured[-1]), history.named(history.measure_weights(step)))
    return (
        rate <= _NOTICEABLE_GROWTH * (earlier[-1].learning_rate or 0)
        and abs(last.loss) <= _NOTICEABLE_GROWTH * max(abs(point.loss) for point in earlier)
        and growth < _NOTICEABLE_GROWTH
    )


def _growth(before: NormsByName, after: NormsByName) -> float:
    names = before.keys() & after.keys()
    old, new = (math.hypot(*(norms[name] for name in names)) for norms in (before, after))
    return new / old if old else 1.0


def _first_to_grow(before: NormsByName, later: list[NormsByName]) -> tuple[str, float] | None:
    """Return the module that is ahead when any has first grown, and its growth by the end."""
    modules: dict[str, NormsByName] = defaultdict(dict)
    for name, norm in before.items():
        modules[name.rpartition(".")[0]][name] = norm
    for norms in later if modules else ():
        module = max(modules, key=lambda each: _growth(modules[each], norms))
        if _growth(modules[module], norms) >= _NOTICEABLE_GROWTH or norms is later[-1]:
            return module, _growth(modules[module], later[-1])
    return None


def _course(points: list[LossPoint], start_of_rise: LossPoint) -> list[LossPoint]:
    """Return the first point, and some from the rise: more of them towards its end."""
    climbing = [start_of_rise, *(point for point in points if point.step > start_of_rise.step)]
    span, most = len(climbing) - 1, _POINTS_SHOWN - 1
    places = {round(span * (1 - (1 - n / most) ** 2)) for n in range(_POINTS_SHOWN)}
    return list(dict.fromkeys([points[0], *(climbing[n] for n in sorted(places))]))
