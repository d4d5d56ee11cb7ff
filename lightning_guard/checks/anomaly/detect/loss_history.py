"""Follow one optimizer's loss and the size of its weights, from which divergence is judged."""

import math
from collections import deque
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_guard.engine.host import Host
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.tensors.norms import Norms, measure, stacked

FAR = 4
"""A high loss exceeds the first by this many times its size, or the progress since if larger."""
STEPS_HIGH = 10
RUNAWAY_STEPS, RUNAWAY_FACTOR = 2, 100
"""An explosion can overflow long before `STEPS_HIGH`."""
RETEST_FACTOR = 10

STEPS_RELAPSED = 30
"""After the loss has halved, it is also high if most of this many lie above the first."""
UPDATES_PER_MEASUREMENT = 100
_MOST_MEASUREMENTS = 40
_CALM_STEPS_TO_RECOVER = 20
_HIGHS_UNTIL_NORMAL = 200
_MOST_POINTS = 512
_SHORTEST_PLATEAU = 50
_NOTICEABLE_RISE = 0.5
_SHARE_OF_PROGRESS = 0.1
"""A rise by less is noise, however many times a loss near 0 it may be."""


class LossPoint(NamedTuple):
    step: int
    loss: float
    learning_rate: float | None


class LossCurve:
    """One optimizer's loss at each update. Older points are thinned out.

    Attributes:
        streak: How many losses in a row have been high.
        has_relapsed: The run has lost what it had learned, so any loss above the first is high.
    """

    def __init__(self) -> None:
        self.points: list[LossPoint] = []
        self.streak, self.has_relapsed = 0, False
        self.start = self._best = math.nan
        self._highs, self._explained, self._streak_to_retest = 0, 0.0, STEPS_HIGH

    def add(self, point: LossPoint) -> None:
        loss, points = point.loss, self.points
        points.append(point)
        if len(points) > _MOST_POINTS:
            del points[1 : _MOST_POINTS // 2 : 2]
        if loss <= self.start:  # nearly always
            self.streak = 0
            if loss < self._best:
                self._best = loss
        elif math.isnan(self.start):
            self._begin_at(loss)
        else:
            self.streak = self.streak + 1 if loss > self.high_level else 0
            self._highs += bool(self.streak)

    @property
    def high_level(self) -> float:
        return self.start if self.has_relapsed else self.start + self._margin

    @property
    def is_suspect(self) -> bool:
        if self.streak < RUNAWAY_STEPS:
            return False
        excess = self._excess
        is_runaway = excess > max(RUNAWAY_FACTOR * self._margin, RETEST_FACTOR * self._explained)
        has_grown = self.streak >= STEPS_HIGH and excess > RETEST_FACTOR * self._explained
        return is_runaway or has_grown or self.streak >= self._streak_to_retest

    def note_relapse(self) -> bool:
        """Return whether the run has just been seen to have lost what it had learned."""
        if self.streak or self.points[-1].loss <= self.start:
            return False
        losses = [point.loss for point in self.points]
        latest, earlier = losses[-STEPS_RELAPSED:], losses[:-STEPS_RELAPSED]
        if sum(loss > self.start for loss in latest) < 0.8 * STEPS_RELAPSED:
            return False
        starts = range(0, len(earlier) - STEPS_HIGH, STEPS_HIGH)
        levels = (median(earlier[n : n + STEPS_HIGH]) for n in starts)
        self.has_relapsed = min(levels, default=self.start) < self.start - abs(self.start) / 2
        self.streak = STEPS_RELAPSED * self.has_relapsed
        return self.has_relapsed

    def note_other_cause(self) -> None:
        """Note that the weights are not what made the loss rise, so far."""
        self._explained = self._excess
        self._streak_to_retest = max(self._streak_to_retest, 2 * self.streak)

    def accept_lasting_rise(self) -> None:
        if self._highs > _HIGHS_UNTIL_NORMAL:
            self._begin_at(max(point.loss for point in self.points[-STEPS_HIGH:]))

    def go_back_to(self, step: int) -> None:
        self.points = [point for point in self.points if point.step < step]
        self._begin_at(self.start)

    def start_of_rise(self) -> int:
        """Return the index of the point where the present rise began, or the last if none has."""
        losses, steps = [p.loss for p in self.points], [p.step for p in self.points]
        level = [median(losses[max(n - 4, 0) : n + 1]) for n in range(len(losses))]
        low = last = len(losses) - 1
        level[last] = max(level[last], losses[last] if self.streak else -math.inf)
        while True:  # down the slope, until it flattens out
            reach = steps[low] - max(_SHORTEST_PLATEAU, steps[last] - steps[low])
            lower = min((n for n in range(low + 1) if steps[n] >= reach), key=level.__getitem__)
            if level[low] <= _noticeably_above(level[lower]):
                break
            low = lower
        limit = _noticeably_above(level[low])
        ordinary = (n for n in range(low, last + 1) if max(level[n], losses[n]) <= limit)
        return last if low == last else max(ordinary, default=0 if low < 5 else low - 4)

    @property
    def is_rising(self) -> bool:
        """Whether the latest losses lie well above the usual ones of late."""
        losses = [point.loss for point in self.points[-_MOST_POINTS // 2 :]] or [0.0]
        usual, now = median(losses), median(losses[-STEPS_HIGH:])
        noise = _SHARE_OF_PROGRESS * (self.start - self._best)
        return bool(self.streak) or now > max(_noticeably_above(usual), usual + noise)

    @property
    def _margin(self) -> float:
        return FAR * max(abs(self.start), self.start - self._best)

    @property
    def _excess(self) -> float:
        return self.points[-1].loss - self.start

    def _begin_at(self, loss: float) -> None:
        self.start, self._best, self.streak, self.has_relapsed = loss, loss, 0, False
        self._highs, self._explained, self._streak_to_retest = 0, 0.0, STEPS_HIGH


def _noticeably_above(level: float) -> float:
    return level + _NOTICEABLE_RISE * abs(level)


class Diverged(NamedTuple):
    """How the weights have run away.

    Attributes:
        first_to_grow: A module, and how many times larger its weights have become.
        scaled_back: A batch's loss with the weights at their earlier size.
        leap_at: The step of a batch whose loss leapt while the weights were still ordinary.
    """

    start_of_rise: LossPoint
    first_to_grow: tuple[str, float] | None
    scaled_back: float | None
    leap_at: int | None


class WeightNorms(NamedTuple):
    """The parameters' norms before the update of one step."""

    step: int
    parameters: list[Tensor]
    pending: QueuedCopy


class LossHistory:
    """One optimizer's losses, and the norms of its weights now and then. This costs no sync.

    Attributes:
        onset: The weights' norms at the first of the high losses.
        diverged: Is set from a finding until the loss has come down again.
    """

    def __init__(self, host: Host, optimizer: Optimizer) -> None:
        self.curve, self.optimizer = LossCurve(), optimizer
        self.weight_norms: deque[WeightNorms] = deque(maxlen=_MOST_MEASUREMENTS)
        self.onset: WeightNorms | None = None
        self.diverged: Diverged | None = None
        self._parameters: dict[str, Tensor] = {}
        self._host, self._updates, self._last_high = host, 0, 0

    def add(self, step: int, loss: float, parameters: dict[str, Tensor]) -> bool:
        """Note an update that is about to be made, and return whether to test for divergence."""
        curve, rate = self.curve, self.optimizer.param_groups[0].get("lr")
        self._parameters = parameters
        self.add_idle(step, loss, rate)
        if self.diverged is not None:
            self._last_high = self._updates if curve.streak else self._last_high
            if self._updates - self._last_high > _CALM_STEPS_TO_RECOVER:
                self.diverged, curve.has_relapsed = None, False
            return False
        if not curve.has_relapsed and curve.note_relapse():
            self.onset = None
        # Small weights grow fast at first, and no more than about double as the updates do.
        if is_power_of_two(self._updates) or 0 < curve.streak <= STEPS_HIGH:
            self.weight_norms.append(self.measure_weights(step))
        elif self._updates % UPDATES_PER_MEASUREMENT == 0:
            self.weight_norms.append(self.measure_weights(step, with_sparse=False))
        if not curve.streak:
            return False
        self._last_high = self._updates
        if curve.streak == 1:
            self.onset = self.weight_norms[-1]
        curve.accept_lasting_rise()
        return curve.is_suspect

    @property
    def idle_updates(self) -> int:
        """For how many updates the weights need not be measured, if no loss is high."""
        if self.diverged is not None or self.curve.streak:
            return 0
        to_power_of_two = 2 ** self._updates.bit_length() - self._updates - 1
        return min(to_power_of_two, (-self._updates - 1) % UPDATES_PER_MEASUREMENT)

    def add_idle(self, step: int, loss: float, rate: Any) -> None:
        self.curve.add(LossPoint(step, loss, None if isinstance(rate, Tensor) else rate))
        self._updates += 1

    def measure_weights(self, step: int, *, with_sparse: bool = True) -> WeightNorms:
        chosen = {n: p for n, p in self._parameters.items() if p.requires_grad and not is_lazy(p)}
        if not with_sparse:  # a pass over a sparse table would cost more than many steps
            chosen = {n: p for n, p in chosen.items() if p.grad is None or not p.grad.is_sparse}
        reading = Norms([], [])
        with self._host.outputs.tolerating("could not measure the weights"):
            reading = measure(chosen)
        tensors = [chosen[name] for name in reading.names]
        return WeightNorms(step, tensors, QueuedCopy(stacked(reading.norms, self._host.device)))

    def named(self, measured: WeightNorms) -> dict[str, float]:
        """Return norms under their present names, which pruning and parametrizations change."""
        names: dict[Tensor, str] = {p: name for name, p in self._host.module.named_parameters()}
        pairs = zip(measured.parameters, measured.pending.read(), strict=True)
        return {names[parameter]: norm for parameter, norm in pairs if parameter in names}

    @property
    def schedulers(self) -> list[str]:
        return [type(s).__name__ for s in self._host.schedulers if s.optimizer is self.optimizer]

    def go_back_to(self, step: int) -> None:
        """Forget what a rollback has undone."""
        self.curve.go_back_to(step)
        self.weight_norms.clear()
        self.weight_norms.append(self.measure_weights(self._host.global_step))
        self.onset = self.diverged = None
