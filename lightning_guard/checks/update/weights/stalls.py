"""Weights that get gradients and stay where they are, and the reason."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim import Optimizer

from lightning_guard.checks.update.epochs import has_finite_epochs
from lightning_guard.checks.update.verdict import Reason, Verdict
from lightning_guard.engine.host import Host
from lightning_guard.observe.elements import Numbers
from lightning_guard.observe.update_sample import Group, GroupKey, Look

_FEW_MOVED = 0.25
_SLIGHT_CHANGE = 1e-6
_FEW_SPACINGS = 8
"""Our figure for an update is an upper bound: Adam's are mostly a fraction of its rate."""
_MOST_LAYERS = 2 / 3
_SMALL_GROUP = 0.1
"""The scales of norm layers are 1, and so stand still in nearly every bfloat16 run."""
_CONVERGED, _VANISHED = 0.1, 1e-6
_DECAYED, _FULL, _COLD = 5e-4, 0.5, 0.1
# How far a run may be when its rate has decayed, or is 0, for that to be the schedule's end.
_LATE, _LAST = 0.75, 0.9
_TROUGH = 0.1
"""A cyclic rate stays near 0 for less than this share of the updates so far."""


class Stillness(NamedTuple):
    """How little some rows have moved between two looks."""

    rows: list[int]
    moved_share: float
    relative_change: float


@dataclass
class _History:
    """What earlier looks have shown of one parameter group.

    Attributes:
        start: The last look after which it moved.
        decayed_at: The run's progress when its rate fell to next to nothing.
    """

    start: Look
    first_rate: float | None
    peak_rate: float = 0.0
    first_gradient: float = 0.0
    decayed_at: float | None = None
    stillness: Stillness | None = None


class Stalls:
    """Judges each parameter group of one optimizer, since a group has one rate."""

    def __init__(self, host: Host, optimizer: Optimizer) -> None:
        self._host, self._optimizer = host, optimizer
        self._groups: dict[GroupKey, _History] = {}
        self._latest: Look | None = None
        self._overflowing: list[Look] = []

    @property
    def is_in_doubt(self) -> bool:
        return bool(self._overflowing) or any(each.stillness for each in self._groups.values())

    def enter(self, look: Look) -> None:
        if not math.isfinite(look.norm):
            is_skipped = look.scale is not None and np.array_equal(look.before, look.after)
            self._overflowing = [*self._overflowing[:1], look] if is_skipped else []
            return
        self._overflowing, self._latest = [], look
        for key, group in look.groups.items():
            history = self._groups.setdefault(key, _History(look, group.rate))
            history.peak_rate = max(history.peak_rate, group.rate or 0)
            history.first_gradient = history.first_gradient or _gradient_size(look, group.rows)
            if (group.rate or 0) >= _DECAYED * history.peak_rate:
                history.decayed_at = None
            elif history.decayed_at is None:
                history.decayed_at = look.progress
            start = history.start
            is_comparable = start is not look and start.names == look.names and key in start.groups
            history.stillness = _stillness(start, look, group) if is_comparable else None
            if history.stillness is None or (group.rate or 0) > (start.groups[key].rate or 0):
                history.start, history.stillness = look, None

    def verdicts(self, updates: int) -> list[Verdict]:
        """Return what has lasted for so many updates."""
        if self._overflowing:
            first, last = self._overflowing[0], self._overflowing[-1]
            is_stuck = last.update - first.update >= updates and (last.scale or 0) <= 1
            figures = {"updates": last.update - first.update, "loss_scale": last.scale}
            return [Verdict(Reason.SCALER_SKIPS, last.names, figures=figures)] if is_stuck else []
        if (look := self._latest) is None:
            return []
        found: dict[Reason, Verdict] = {}
        for key, group in look.groups.items():
            history = self._groups[key]
            verdict = self._slow_warm_up(look, group, history) if look.update >= updates else None
            if history.stillness and look.update - history.start.update >= updates:
                verdict = verdict or self._stall(look, group, history, history.stillness)
            if verdict and verdict.reason in found:
                found[verdict.reason].parameters += verdict.parameters
            elif verdict:
                found[verdict.reason] = verdict
        return list(found.values())

    def _stall(
        self, look: Look, group: Group, history: _History, still: Stillness
    ) -> Verdict | None:
        parameters = list(look.parameters.values())
        dtype = parameters[still.rows[0]].dtype
        gradient, rate = _gradient_size(look, still.rows), group.rate
        if rate != 0:
            size = sum(parameters[row].numel() for row in group.rows)
            is_small = size < _SMALL_GROUP * sum(each.numel() for each in parameters)
            if is_small or gradient < max(_VANISHED, _CONVERGED * history.first_gradient):
                return None
        if (reason := self._reason(look, group, history, dtype)) is None:
            return None
        weight = float(np.median(np.abs(look.before[still.rows])))
        spacing = torch.finfo(dtype).eps * 2.0 ** math.floor(math.log2(weight or 1))
        update = (rate or 0) * (1 if group.is_adaptive else gradient)
        is_lost = weight and update < _FEW_SPACINGS * max(spacing, _SLIGHT_CHANGE * weight)
        is_undone = not is_lost and _is_pinned(look.after[still.rows])
        if reason in (Reason.ROUNDING, Reason.TINY_UPDATE) and is_undone:
            return None
        figures: dict[str, Any] = {
            "updates": look.update - history.start.update,
            "learning_rate": rate,
            "peak_learning_rate": history.peak_rate,
            "update_size": update,
            "weight_size": weight,
            "spacing": spacing,
            "dtype": str(dtype).removeprefix("torch."),
            "moved_share": still.moved_share,
            "relative_change": still.relative_change,
        }
        rows = group.rows if rate == 0 else still.rows
        return Verdict(reason, [look.names[row] for row in rows], figures=figures)

    def _reason(
        self, look: Look, group: Group, history: _History, dtype: torch.dtype
    ) -> Reason | None:
        """Return `None` where a schedule means the weights to rest."""
        rate, peak = group.rate, history.peak_rate
        progress = max(history.start.progress or 0, history.decayed_at or 0)
        if rate is None or self._awaits_warm_up(look, group, history):
            return None
        if rate == 0:
            return Reason.ZERO_RATE if progress < _LAST else None
        if rate < _DECAYED * peak:
            is_trough = look.update - history.start.update < _TROUGH * look.update
            return None if is_trough or progress >= _LATE else Reason.DECAYED_RATE
        if rate < _FULL * max(peak, group.base_rate or 0):
            return None
        return Reason.ROUNDING if dtype.itemsize < 4 else Reason.TINY_UPDATE

    def _awaits_warm_up(self, look: Look, group: Group, history: _History) -> bool:
        """A schedule that goes by epochs shows nothing of its course in the first."""
        host, base = self._host, group.base_rate
        if base is None and not any(each.rate for each in look.groups.values()):
            base = self._optimizer.defaults.get("lr")  # a hook has set every rate
        has_more = (host.planned_epochs or math.inf) > 1 and has_finite_epochs(host)
        is_cold = history.peak_rate < _COLD * float(base or 0)
        goes_by_steps = any(count > 1 for count in self._schedulers_counts())
        return look.epoch == 0 and has_more and is_cold and not goes_by_steps

    def _slow_warm_up(self, look: Look, group: Group, history: _History) -> Verdict | None:
        """Recognise a warm-up whose length is in steps, and which advances once an epoch."""
        first, rate, base = history.first_rate, group.rate, group.base_rate
        epochs = self._host.planned_epochs
        if first is None or not (rate and base and epochs and look.epoch) or self._host.is_resumed:
            return None
        slope = (rate - first) / look.epoch
        last = first + slope * (math.ceil(epochs) - 1)
        goes_by_epochs = any(count <= self._host.epoch + 1 for count in self._schedulers_counts())
        # A straight line through 0, up to an epoch.
        if first <= 1.01 * slope and last < _COLD * base and goes_by_epochs:
            figures = {
                "learning_rate": rate,
                "last_learning_rate": last,
                "base_learning_rate": base,
            }
            names = [look.names[row] for row in group.rows]
            return Verdict(Reason.SLOW_WARM_UP, names, figures=figures)
        return None

    def _schedulers_counts(self) -> list[int]:
        """Return how often each has advanced, if it tells."""
        own = (each for each in self._host.schedulers if each.optimizer is self._optimizer)
        return [each.last_epoch for each in own if hasattr(each, "last_epoch")]


def _stillness(start: Look, look: Look, group: Group) -> Stillness | None:
    """Judge by the elements that have a gradient, and return `None` if the group has moved."""
    origin = start.before.copy()
    origin[look.wanders] = look.before[look.wanders]
    pushed, shapes = look.gradients != 0, [each.ndim for each in look.parameters.values()]
    counts = pushed.sum(1)
    rows = [row for row in group.rows if counts[row]]
    # A bias may have no true gradient, or begin at 0, where the least update shows.
    judged = [row for row in rows if shapes[row] > 1] or rows
    change = (look.after - origin) * pushed
    with np.errstate(all="ignore"):
        moved = (change != 0).sum(1) / counts
        relative = np.linalg.norm(change, axis=1) / np.linalg.norm(origin * pushed, axis=1)
    is_still = (moved < _FEW_MOVED) | (relative < _SLIGHT_CHANGE)
    if not judged or is_still[judged].mean() <= _MOST_LAYERS:
        return None
    still = [row for row in rows if is_still[row]]
    changes = np.nan_to_num(relative[still], posinf=0)
    return Stillness(still, float(moved[still].mean()), float(np.median(changes)))


def _is_pinned(weights: Numbers) -> bool:
    """Say whether most weights have one size, as they do where a clamp or a mask holds them."""
    return bool(np.unique(np.abs(weights), return_counts=True)[1].max() > weights.size / 2)


def _gradient_size(look: Look, rows: list[int]) -> float:
    """Return the root mean square of the sampled elements that have one."""
    elements = look.gradients[rows]
    return float(np.linalg.norm(elements)) / math.sqrt(np.count_nonzero(elements) or 1)
