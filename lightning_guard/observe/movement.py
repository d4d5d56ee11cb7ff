"""How far each parameter group of an optimizer moves from one sampled update to the next."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch.optim import Optimizer

from lightning_guard.engine.host import Host
from lightning_guard.observe.parameters import ParameterIndex
from lightning_guard.observe.update_sample import GroupKey, ParameterGroup, UpdateSample

SLIGHT_CHANGE = 1e-6
DECAYED = 5e-4
"""A learning rate below this share of its peak is next to nothing."""
_FEW_MOVED = 0.25
_MOST_LAYERS = 2 / 3


class Stillness(NamedTuple):
    """How little some rows of a sample have moved since an earlier one."""

    rows: list[int]
    moved_share: float
    relative_change: float


@dataclass
class GroupHistory:
    """What the samples so far have shown of one parameter group.

    Attributes:
        latest: The group as the last sample has it.
        start: The last sample after which it moved.
        decayed_at: The run's progress when its rate fell to next to nothing.
        stillness: Is set if it has not moved since `start`.
    """

    latest: ParameterGroup
    start: UpdateSample
    first_rate: float | None
    peak_rate: float = 0.0
    first_gradient: float = 0.0
    decayed_at: float | None = None
    stillness: Stillness | None = None


class RateSchedule(NamedTuple):
    """What is known of the plan for an optimizer's learning rates.

    Attributes:
        scheduler_steps: How often each of its schedulers has advanced, where it tells.
        default_rate: The one that the optimizer was made with.
    """

    planned_epochs: float | None
    has_finite_epochs: bool
    is_resumed: bool
    epoch: int
    scheduler_steps: list[int]
    default_rate: float | None

    @classmethod
    def of(cls, host: Host, optimizer: Optimizer) -> "RateSchedule":
        own = (each for each in host.schedulers if each.optimizer is optimizer)
        steps = [each.last_epoch for each in own if hasattr(each, "last_epoch")]
        plan = host.planned_epochs, host.has_finite_epochs, host.is_resumed
        return cls(*plan, host.epoch, steps, optimizer.defaults.get("lr"))


@dataclass
class Movement:
    """One optimizer's updates so far.

    Attributes:
        model: Names the parameters, and makes a `ParameterSet` of some.
        patience: For how many updates a fault must have lasted.
        latest: The last sample whose gradient was finite, or `None` before there is one. A rule
            may see the same sample twice. `update_sample.py` describes its fields.
        groups: The history of each of `latest.groups`, which are split by dtype too.
        skipped: The first and the last of the samples since, if a GradScaler has skipped them all.
    """

    model: ParameterIndex
    patience: int
    schedule: RateSchedule
    latest: UpdateSample | None = None
    groups: dict[GroupKey, GroupHistory] = field(default_factory=dict)
    skipped: list[UpdateSample] = field(default_factory=list)

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.skipped) or any(each.stillness for each in self.groups.values())

    def add(self, sample: UpdateSample) -> None:
        if not math.isfinite(sample.norm):
            is_skipped = sample.scale is not None and np.array_equal(sample.before, sample.after)
            self.skipped = [*self.skipped[:1], sample] if is_skipped else []
            return
        self.skipped, self.latest = [], sample
        for key, group in sample.groups.items():
            history = self.groups.setdefault(key, GroupHistory(group, sample, group.rate))
            history.latest, rate, start = group, group.rate or 0, history.start
            history.peak_rate = max(history.peak_rate, rate)
            history.first_gradient = history.first_gradient or sample.gradient_size(group.rows)
            if rate >= DECAYED * history.peak_rate:
                history.decayed_at = None
            elif history.decayed_at is None:
                history.decayed_at = sample.progress
            is_alike = start is not sample and start.names == sample.names and key in start.groups
            history.stillness = _stillness(start, sample, group) if is_alike else None
            if history.stillness is None or rate > (start.groups[key].rate or 0):
                history.start, history.stillness = sample, None


def _stillness(
    start: UpdateSample, sample: UpdateSample, group: ParameterGroup
) -> Stillness | None:
    """Judge by the elements that have a gradient, and return `None` if the group has moved."""
    origin = start.before.copy()
    origin[sample.sparse_rows] = sample.before[sample.sparse_rows]
    pushed, shapes = sample.gradients != 0, [each.ndim for each in sample.parameters.values()]
    counts = pushed.sum(1)
    rows = [row for row in group.rows if counts[row]]
    # A bias may have no true gradient, or begin at 0, where the least update shows.
    judged = [row for row in rows if shapes[row] > 1] or rows
    change = (sample.after - origin) * pushed
    with np.errstate(all="ignore"):
        moved = (change != 0).sum(1) / counts
        relative = np.linalg.norm(change, axis=1) / np.linalg.norm(origin * pushed, axis=1)
    is_still = (moved < _FEW_MOVED) | (relative < SLIGHT_CHANGE)
    if not judged or is_still[judged].mean() <= _MOST_LAYERS:
        return None
    still = [row for row in rows if is_still[row]]
    changes = np.nan_to_num(relative[still], posinf=0)
    return Stillness(still, float(moved[still].mean()), float(np.median(changes)))
