"""The optimizer steps, and the weights all but stay where they are."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.rule import rule
from lightning_guard.engine.tensors.describe import spell_dtype
from lightning_guard.observe.elements import Numbers
from lightning_guard.observe.movement import DECAYED, SLIGHT_CHANGE, GroupHistory, Movement
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.scaled_clipping import ShrunkGradient
from lightning_guard.observe.update_sample import UpdateSample

_FEW_SPACINGS = 8
"""Our figure for an update is an upper bound: Adam's are mostly a fraction of its rate."""
_SMALL_GROUP = 0.1
"""The scales of norm layers are 1, and so stand still in nearly every bfloat16 run."""
_CONVERGED, _VANISHED = 0.1, 1e-6
_FULL_RATE, _COLD_RATE = 0.5, 0.1
# How far a run may be when its rate has decayed, or is 0, for that to be the schedule's end.
_LATE, _LAST = 0.75, 0.9
_TROUGH = 0.1
"""A cyclic rate stays near 0 for less than this share of the updates so far."""
_SURELY_SCALED = 1e-3
"""Where no line can be found, a gradient's norm below this is evidence enough."""

_FREEZE = "If they are meant to stay as they are, declare it with `requires_grad_(False)`."
_STILL = "all but stood still for {updates} updates: "
_MOVEMENT = {
    "Update": "About {update_size:.2g} before clipping, at a rate of {learning_rate:.3g}, where "
    "{dtype} numbers near a typical weight of {weight_size:.2g} lie {spacing:.2g} apart.",
    "Moved": "{moved_share:.0%} of the sampled weights, by {relative_change:.2g} of their size.",
}
# By reason: what the weights do, and the fix. The evidence fills in the figures.
_WORDS = {
    "zero_rate": (
        "stood still for {updates} updates: their learning rate is 0{fallen}.",
        "Check the rate, and that the scheduler's length is in the unit that it advances in: "
        '`"interval": "step"` goes with `trainer.estimated_stepping_batches`. Freezing by a rate '
        "of 0 looks the same: declare it with `requires_grad_(False)`.",
    ),
    "decayed_rate": (
        _STILL + "their learning rate has fallen from {peak_learning_rate:.3g} to "
        "{learning_rate:.3g}, with much of the run still to go.",
        "Check that the scheduler advances in the unit that its settings are in, epochs or steps, "
        "or give it a lowest rate. If the decay is meant, the run can end here.",
    ),
    "slow_warm_up": (
        "train at a learning rate of {learning_rate:.3g}: the warm-up advances once an epoch, and "
        "at this pace reaches {last_learning_rate:.3g} of {base_learning_rate:.3g} by the end.",
        'If its length is in steps, return `{"scheduler": scheduler, "interval": "step"}` from '
        "`configure_optimizers`. A short trial of a long schedule looks the same.",
    ),
    "tiny_update": (
        _STILL + "at a learning rate of {learning_rate:.3g}, updates are lost to rounding, or "
        "nearly so.",
        f"Raise the learning rate, or see what makes or clips the gradient so small. {_FREEZE}",
    ),
    "rounding": (
        _STILL + "their updates are smaller than {dtype} can hold, and are lost to rounding.",
        'Keep the weights in float32, with `precision="bf16-mixed"` or `"16-mixed"`, or use an '
        f"optimizer with Kahan summation or stochastic rounding, or a higher rate. {_FREEZE}",
    ),
    "scaler_skips": (
        "stood still for {updates} updates: the GradScaler skips them for a NaN or Inf in the "
        "gradient, although the loss scale has fallen to {loss_scale:.3g}.",
        "The scale is not the cause. `AnomalyLocator` names the op that makes the value.",
    ),
    "scaled_clipping": (
        "have their gradients clipped while those still carry the loss scale of {loss_scale:g}. "
        "Unscaling follows, so the optimizer gets a norm of only {gradient_norm:.2g}.",
        "Clip after unscaling: with `gradient_clip_val`, with `self.clip_gradients` under `Guard`, "
        "or in `on_before_optimizer_step` with an optimizer that is not fused.",
    ),
}


class _Stall(NamedTuple):
    """Why some parameters of one group do not move."""

    reason: str
    names: list[str]
    evidence: dict[str, Any]


@rule(on=Movement)
def not_moving(movement: Movement) -> Iterator[Diagnosis]:
    """Judge each parameter group by itself, since a group has one learning rate."""
    sample, found = movement.latest, dict[str, _Stall]()
    if sample is None or movement.skipped:
        return
    for history in (movement.groups[key] for key in sample.groups):
        stall = _slow_warm_up(movement, sample, history) or _stall(movement, sample, history)
        if stall and found.setdefault(stall.reason, stall) is not stall:
            found[stall.reason].names.extend(stall.names)
    yield from (_diagnosis(movement.model, stall) for stall in found.values())


@rule(on=Movement)
def scaler_skips(movement: Movement) -> Iterator[Diagnosis]:
    if movement.skipped:
        last = movement.skipped[-1]
        updates = last.update - movement.skipped[0].update
        if updates >= movement.patience and (last.scale or 0) <= 1:
            evidence = {"updates": updates, "loss_scale": last.scale}
            yield _diagnosis(movement.model, _Stall("scaler_skips", last.names, evidence))


@rule(on=ShrunkGradient)
def scaled_clipping(seen: ShrunkGradient) -> Iterator[Diagnosis]:
    sample, factor = seen.sample, seen.sample.shrinkage
    if seen.site or (seen.is_compiled and sample.norm < _SURELY_SCALED):
        evidence = {"loss_scale": sample.scale, "gradient_norm": sample.norm, "shrinkage": factor}
        diagnosis = _diagnosis(seen.model, _Stall("scaled_clipping", sample.names, evidence))
        facts = {"Shrunk": f"By a factor of {factor:.3g} between backward and the update."}
        yield replace(diagnosis, site=seen.site, facts=facts)


def _stall(movement: Movement, sample: UpdateSample, history: GroupHistory) -> _Stall | None:
    group, still = history.latest, history.stillness
    updates, rate = sample.update - history.start.update, group.rate
    if not still or updates < movement.patience or rate is None:
        return None
    parameters, gradient = list(sample.parameters.values()), sample.gradient_size(still.rows)
    size = sum(parameters[row].numel() for row in group.rows)
    dtype = parameters[still.rows[0]].dtype
    is_small = size < _SMALL_GROUP * sum(each.numel() for each in parameters)
    if rate and (is_small or gradient < max(_VANISHED, _CONVERGED * history.first_gradient)):
        return None
    reason = _reason(sample, history, dtype)
    if reason is None or _awaits_warm_up(movement, sample, history):
        return None
    weight = float(np.median(np.abs(sample.before[still.rows])))
    spacing = torch.finfo(dtype).eps * 2.0 ** math.floor(math.log2(weight or 1))
    update = rate * (1 if group.is_adaptive else gradient)
    is_lost = weight and update < _FEW_SPACINGS * max(spacing, SLIGHT_CHANGE * weight)
    may_be_clamped = reason in ("rounding", "tiny_update") and not is_lost
    if may_be_clamped and _are_pinned(sample.after[still.rows]):
        return None
    evidence = {
        "updates": updates,
        "learning_rate": rate,
        "peak_learning_rate": history.peak_rate,
        "update_size": update,
        "weight_size": weight,
        "spacing": spacing,
        "dtype": spell_dtype(dtype),
        "moved_share": still.moved_share,
        "relative_change": still.relative_change,
    }
    return _Stall(reason, [sample.names[n] for n in (still.rows if rate else group.rows)], evidence)


def _reason(sample: UpdateSample, history: GroupHistory, dtype: torch.dtype) -> str | None:
    """Return `None` where a schedule means the weights to stand still."""
    rate, peak = history.latest.rate, history.peak_rate
    progress = max(history.start.progress or 0, history.decayed_at or 0)
    if not rate:
        return "zero_rate" if progress < _LAST else None
    if rate < DECAYED * peak:
        is_trough = sample.update - history.start.update < _TROUGH * sample.update
        return None if is_trough or progress >= _LATE else "decayed_rate"
    if rate < _FULL_RATE * max(peak, history.latest.base_rate or 0):
        return None
    return "rounding" if dtype.itemsize < 4 else "tiny_update"


def _awaits_warm_up(movement: Movement, sample: UpdateSample, history: GroupHistory) -> bool:
    """Say whether the rate is still low because its schedule advances only between epochs."""
    schedule, base = movement.schedule, history.latest.base_rate
    if base is None and not any(each.rate for each in sample.groups.values()):
        base = schedule.default_rate  # a hook has set every rate
    has_more = (schedule.planned_epochs or math.inf) > 1 and schedule.has_finite_epochs
    is_cold = history.peak_rate < _COLD_RATE * float(base or 0)
    goes_by_steps = any(count > 1 for count in schedule.scheduler_steps)
    return sample.epoch == 0 and has_more and is_cold and not goes_by_steps


def _slow_warm_up(movement: Movement, sample: UpdateSample, history: GroupHistory) -> _Stall | None:
    """Recognise a warm-up whose length is in steps, and which advances once an epoch."""
    schedule, group = movement.schedule, history.latest
    first, rate, base = history.first_rate, group.rate, group.base_rate
    is_due = sample.epoch and sample.update >= movement.patience and not schedule.is_resumed
    if first is None or not (is_due and rate and base and schedule.planned_epochs):
        return None
    slope = (rate - first) / sample.epoch
    last = first + slope * (math.ceil(schedule.planned_epochs) - 1)
    goes_by_epochs = any(count <= schedule.epoch + 1 for count in schedule.scheduler_steps)
    # A straight line through 0, up to an epoch.
    if first <= 1.01 * slope and last < _COLD_RATE * base and goes_by_epochs:
        evidence = {"learning_rate": rate, "last_learning_rate": last, "base_learning_rate": base}
        return _Stall("slow_warm_up", [sample.names[row] for row in group.rows], evidence)
    return None


def _are_pinned(weights: Numbers) -> bool:
    """Say whether most weights have one size, as they do where a clamp or a mask holds them."""
    return bool(np.unique(np.abs(weights), return_counts=True)[1].max() > weights.size / 2)


def _diagnosis(model: ParameterIndex, stall: _Stall) -> Diagnosis:
    (reason, names, evidence), (what, hint) = stall, _WORDS[stall.reason]
    weights, peak = model.select(names), evidence.get("peak_learning_rate")
    fallen = f", down from {peak:.3g}" if peak else ""
    summary = f"{weights} {what.format(**evidence, fallen=fallen)}"
    has_figures = "spacing" in evidence and reason != "zero_rate"
    facts = {label: text.format(**evidence) for label, text in _MOVEMENT.items() if has_figures}
    return Diagnosis(
        "not_moving", summary, hint, reason, parameters=weights, facts=facts, evidence=evidence
    )
