"""Compare the scale of the validation inputs with training's, and test whether it matters."""

import math
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.compat.devices import CPU, is_capturing
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.step import Step
from lightning_guard.observe.call_listener import (
    Around,
    BatchRerun,
    CallHook,
    rerunning,
)
from lightning_guard.observe.elements import is_plain
from lightning_guard.observe.losses.monitor import LossMonitor

_TRAINING_BATCHES, _MOST_ELEMENTS = 8, 2**16
_FAR = 3


class Scale(NamedTuple):
    """The mean and the standard deviation of a tensor's elements."""

    mean: float
    deviation: float


class InputScales(NamedTuple):
    """An input whose scale in validation is far from that in training.

    Attributes:
        loss: Of a validation batch; `rescaled_loss` with that input brought to training's scale.
        training_loss: The same loss in training, of late.
    """

    place: str
    training: Scale
    validation: Scale
    loss: float
    rescaled_loss: float
    training_loss: float


class ScaleMonitor(Monitor):
    """Observes `InputScales` if the first batch of validation 1, 2, 4... has an unusual scale."""

    def __init__(self, runner: Runner, losses: LossMonitor) -> None:
        super().__init__(runner)
        self._losses, self._evaluations, self._is_due = losses, 0, False
        self._training: dict[str, list[QueuedCopy]] = defaultdict(list)

    def evaluation_started(self) -> None:
        self._evaluations += bool(self.counts.batches)
        is_known = self.runner.has_reported("input_mismatch")
        self._is_due = is_power_of_two(self._evaluations) and not is_known

    def step_started(self, step: Step, batch: Any) -> None:
        if is_capturing(self.host.device):
            return
        if step.is_training and self.counts.batches <= _TRAINING_BATCHES and self.host.may_validate:
            for place, member in _inputs(batch).items():
                self._training[place].append(QueuedCopy(_moments(member)))
        elif not step.is_training and self._is_due:
            self._is_due = False
            self._compare(step, batch)

    def batch_ended(self, batch: Any) -> None:
        if self.counts.batches >= _TRAINING_BATCHES:
            self.pause(math.inf)

    def _compare(self, step: Step, batch: Any) -> None:
        for place, member in _inputs(batch).items():
            if place not in self._training:
                continue
            moments = torch.stack([each.on_cpu() for each in self._training[place]])
            training, own = _scale(moments), _scale(_moments(member))
            # The ordinary samples must be far too, since a few outliers may be the task.
            sizes = member.reshape(len(member), -1).float().norm(dim=1)
            ordinary = member[sizes.argsort()[len(member) // 3 :][: len(member) // 3 + 1]]
            if not (_is_far(own, training) and _is_far(_scale(_moments(ordinary)), training)):
                continue
            rescaled = (member - own.mean) * (training.deviation / own.deviation) + training.mean
            # Beyond training's range a loss may fail an assertion, which ends the run on a GPU.
            rescaled = rescaled.clamp(float(moments[:, 2].min()), float(moments[:, 3].max()))
            if losses := self._losses_of(step, batch, {place: rescaled}):
                self.runner.observe(InputScales(place, training, own, *losses))

    def _losses_of(self, step: Step, batch: Any, rescaled: dict[str, Tensor]) -> list[float]:
        """Use the loss that validation computes. If it has none, use the training step's."""
        host, progress = self.host, self._losses.progress
        if not (progress.losses and self._losses.step and self._losses.early):
            return []
        names = {call.site.op for call in self._losses.early.calls if "target" in call}
        # A batch that the training step was not written for may fail an assertion too.
        for each in (step, self._losses.step) if host.device == CPU else (step,):
            with suppress(CannotRerun), rerunning(host, each, batch) as rerun:
                before, after = _losses(rerun, names, {}), _losses(rerun, names, rescaled)
                if before and after:
                    return [sum(before), sum(after), progress.level]
        return []


def _losses(rerun: BatchRerun, names: set[str], changes: dict[str, Tensor]) -> list[float]:
    """Return a training step's losses, or the results of the named functions in another step."""
    if rerun.step.is_training:
        return rerun.run(changes=changes)
    values: list[float] = []

    def note_value(call: FunctionCall, _: Any) -> Around:
        result = yield call
        values.append(float(result.detach().float().mean()) * (-1 if call.name == "gather" else 1))

    rerun.run(CallHook(rerun.step.module, note_value, names), changes=changes)
    return values


def _inputs(batch: Any) -> dict[str, Tensor]:
    return {
        place: member.detach()
        for place, member in tensor_leaves(batch).items()
        if is_plain(member) and member.is_floating_point() and member.ndim > 1 and member.numel()
    }


def _moments(member: Tensor) -> Tensor:
    """Return the variance, the mean, the minimum and the maximum."""
    values = member.flatten()[:: member.numel() // _MOST_ELEMENTS | 1].float()
    return torch.stack([*torch.var_mean(values, correction=0), *values.aminmax()])


def _is_far(own: Scale, training: Scale) -> bool:
    if not (own.deviation > 0 and training.deviation > 0):
        return False
    ratio = own.deviation / training.deviation
    return max(ratio, 1 / ratio, abs(own.mean - training.mean) / training.deviation) >= _FAR


def _scale(moments: Tensor) -> Scale:
    """Take the moments of one batch, or a row of them for each of several."""
    variances, means = moments.cpu().view(-1, 4).T[:2]
    return Scale(float(means.mean()), float((variances.mean() + means.var(correction=0)).sqrt()))
