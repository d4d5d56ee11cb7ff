"""Compare how well predictions fit their own targets with how well they fit other samples'."""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_guard.observe.losses.calls import LossCall

WINDOW, LONGEST_WINDOW = 40, 160
"""How many comparisons a verdict rests on. Small batches need the longer window."""
_FEWEST_TO_PASS, _FEWEST_TO_FAIL, _FEWEST_DISTINCT = 5, 20, 10
_FEWEST_NUMBERS = 128
_SURE_GAIN, _NO_GAIN, _SLIGHT_GAIN = 0.04, 0.02, 0.1
"""Broken runs gain under 1%, and a regression that explains 4% of the variance gains 8%."""
_WORSE = 1.2
_TARGETS_KEPT, _TARGETS_PER_CLASS = 4096, 10


class LossPair(NamedTuple):
    """One batch's mean loss with its `own` targets, and with those of `other` samples.

    Attributes:
        targets: A checksum that tells whether they differ from batch to batch.
        size: How many numbers the means are over.
    """

    own: float
    other: float
    targets: float
    size: float


@dataclass
class Fit:
    """The latest comparisons for one loss. Their *gain* is the share by which `own` is lower.

    Attributes:
        call: The latest call. A loss that is written by hand has none, and no natural zero.
        share: Of the step's loss, when this one was first seen.
        is_whole_loss: The step's loss is this call's plain mean, so `guess` compares with it.
        signs: Holds 1 if training lowers this loss for some rows, and -1 if it raises it for some.
    """

    call: LossCall | None = None
    share: float = 1.0
    is_whole_loss: bool = False
    signs: set[int] = field(default_factory=set)
    comparisons: deque[LossPair] = field(default_factory=lambda: deque(maxlen=LONGEST_WINDOW))
    _targets: deque[Tensor] = field(default_factory=lambda: deque(maxlen=WINDOW))
    _gains: dict[int, tuple[float, float]] = field(default_factory=dict)

    def append(self, comparison: LossPair) -> None:
        self.comparisons.append(comparison)
        self._gains.clear()

    def gain(self, last: int = WINDOW) -> tuple[float, float]:
        """Return the gain over the last comparisons, and its standard error."""
        last = min(last, len(self.comparisons))
        if last not in self._gains:  # each comparison is followed by many questions
            pairs = self._latest(last)
            scale = sum(abs(each.other) for each in pairs) / last or 1
            gains = [(each.other - each.own) / scale for each in pairs]
            mean = sum(gains) / last
            error = math.dist(gains, [mean] * last) / math.sqrt(last * (last - 1) or 1)
            self._gains[last] = mean, error
        return self._gains[last]

    def own(self, last: int = WINDOW) -> float:
        return fmean(each.own for each in self._latest(last))

    def _latest(self, count: int) -> list[LossPair]:
        return list(self.comparisons)[-count:]

    @property
    def is_learning(self) -> bool:
        """Whether the latest few, or the latest many, show a gain that is no luck."""
        if len(self.comparisons) < _FEWEST_TO_PASS or -1 in self.signs:
            return False
        for last in (_FEWEST_TO_PASS, WINDOW // 3, WINDOW, LONGEST_WINDOW):
            gain, error = self.gain(last)
            is_enough = sum(each.size for each in self._latest(last)) >= _FEWEST_NUMBERS
            is_sure = is_enough and gain - 3 * error > _SURE_GAIN
            if is_sure and self.own(last) < (self.guess or math.inf):
                return True
        return False

    @property
    def is_promising(self) -> bool:
        """Whether the latest comparison shows a gain that the four before it do not all show."""
        pairs = self._latest(_FEWEST_TO_PASS)
        gains = [each.own < (1 - _SLIGHT_GAIN) * each.other for each in pairs]
        return gains[-1] and not all(gains)

    @property
    def can_fail(self) -> bool:
        """Whether a lack of gain is a fault. It is none with constant targets or mixed signs."""
        kept = self.comparisons
        if len(kept) < _FEWEST_TO_FAIL or len(self.signs) > 1:
            return False
        is_positive = all(each.other > 0 for each in kept)
        return is_positive and len({each.targets for each in kept}) >= _FEWEST_DISTINCT

    @property
    def is_failing(self) -> bool:
        if not self.can_fail:
            return False
        gain, error = self.gain()
        if self.gain(WINDOW // 4)[0] > _SURE_GAIN + 3 * error:  # it may have begun of late
            return False
        if self.call is None and gain > 4 * error:  # other terms may make a real gain look small
            return False
        highest = min(gain + 2 * error for gain, error in map(self.gain, (WINDOW, LONGEST_WINDOW)))
        return highest < (_SLIGHT_GAIN if self.is_worse_than_guessing else _NO_GAIN)

    @property
    def is_worse_than_guessing(self) -> bool:
        return self.can_fail and self.own() > _WORSE * (self.guess or math.inf)

    @property
    def is_recovering(self) -> bool:
        """Whether the loss is clearly falling, as it does after a change of task."""
        own = np.array([each.own for each in self._latest(WINDOW)])
        earlier, later = np.array_split(own, 2)
        return bool(earlier.mean() - later.mean() > 3 * own.std() / math.sqrt(len(own)))

    @property
    def guess(self) -> float | None:
        """The loss of the best constant prediction, if the step's loss compares with it."""
        if not (self.is_whole_loss and self.call and self._targets):
            return None
        call, width = self.call, self._targets[-1].shape[1]
        targets = torch.cat([each for each in self._targets if each.shape[1] == width])
        if not targets.is_floating_point():
            counts = targets.unique(return_counts=True)[1]
            if len(targets) < _TARGETS_PER_CLASS * len(counts):  # too few to tell the frequencies
                return None
            return float(torch.special.entr(counts / len(targets)).sum())
        if len(targets) < _TARGETS_PER_CLASS:
            return None
        best = targets.mean(0).expand_as(targets)
        prediction = best.logit(1e-6) if _takes_logits(call) else best
        return float(_losses_of(call, prediction, targets).mean())

    def add(self, calls: list[LossCall], step_loss: float) -> None:
        """Add the calls that one step has made from one line."""
        self.call = call = calls[-1]
        comparisons = [each for each in map(self._compare, calls) if each]
        if comparisons and np.isfinite(comparisons).all():
            self.append(LossPair(*map(fmean, zip(*comparisons, strict=True))))
        is_only_term = math.isclose(float(call["value"]), step_loss, rel_tol=0.01)
        self.is_whole_loss = is_only_term and _is_plain_mean(call)

    def _compare(self, call: LossCall) -> LossPair | None:
        weights, rows = call["weight"], call["rows"]
        prediction, target = call["prediction"], call["target"]
        lowest, highest = map(float, weights.aminmax())
        self.signs |= {sign for sign in (1, -1) if max(sign * lowest, sign * highest) > 0}
        is_kept = rows.diff(prepend=rows[:1] - 1) != 0
        if not target.is_floating_point():
            is_kept &= target[:, 0] != call.ignore_index
        prediction, target, counts = _rows(is_kept, prediction, target, weights != 0)
        own = _losses_of(call, prediction, target)
        counts = counts.any(1, keepdim=True) if own.shape[1] == 1 else counts.expand_as(own)
        # A loss that keeps only the hardest rows would make any model look bad.
        if not counts.all() and own[counts].mean() > own[~counts].mean():
            counts = own.isfinite()
        if not (is_kept := counts.any(1)).any():
            return None
        prediction, target, own, counts = _rows(is_kept, prediction, target, own, counts)
        earlier = self._targets[-1] if self._targets else None
        self._targets.append(target[: max(_TARGETS_KEPT // target.shape[1], 2)])

        shares = counts.float()
        if _is_weighted(call) and _are_labels(target):  # a rare class may be what matters
            _, classes, sizes = target.unique(return_inverse=True, return_counts=True)
            shares = shares / sizes[classes]
        # Half a batch away lies the same position of another sample, unless the batch is doubled.
        for shift in (len(target) // 2, len(target) // 3):
            if not (others := target.roll(shift, 0)).equal(target):
                other_shares = shares.roll(shift, 0) * counts
                break
        else:  # a batch of one sample, or of one class
            if earlier is None or earlier.shape != target.shape or earlier.equal(target):
                return None
            others, other_shares = earlier, shares
        other = _losses_of(call, prediction, others)
        checksum = (target.nan_to_num().sum(1) * torch.arange(1, len(target) + 1)).sum()
        means = _mean(own, shares), _mean(other, other_shares)
        return LossPair(*means, float(checksum), int(counts.sum()))


def _losses_of(call: LossCall, prediction: Tensor, target: Tensor) -> Tensor:
    """Return a matrix of losses with a row for each prediction. A perfect one gets 0."""
    if call.kind == "distance":
        options = {key: call.options[key] for key in ("beta", "delta") if key in call.options}
        losses: Tensor = getattr(F, call.site.op)(prediction, target, reduction="none", **options)
        return losses
    if call.kind == "binary":
        logits = prediction if _takes_logits(call) else prediction.logit(1e-7)
        chance = target.clamp(0, 1)
        entropy = torch.special.entr(chance) + torch.special.entr(1 - chance)
        return F.binary_cross_entropy_with_logits(logits, target, reduction="none") - entropy
    logarithms = prediction.log_softmax(1)
    if not target.is_floating_point():
        return -logarithms.gather(1, target)
    target = target.exp() if call.options.get("log_target") else target
    return (target.xlogy(target) - target * logarithms).nan_to_num().sum(1, keepdim=True)


def _rows(is_kept: Tensor, *matrices: Tensor) -> tuple[Tensor, ...]:
    return matrices if is_kept.all() else tuple(each[is_kept] for each in matrices)


def _mean(losses: Tensor, shares: Tensor) -> float:
    return float((losses.where(shares > 0, 0) * shares).sum() / shares.sum())


def _takes_logits(call: LossCall) -> bool:
    return call.site.op == "binary_cross_entropy_with_logits"


def _are_labels(target: Tensor) -> bool:
    return not target.is_floating_point() or bool(((target == 0) | (target == 1)).all())


def _is_weighted(call: LossCall) -> bool:
    weights = call["weight"]
    has_weights = call.options.get("weight") or call.options.get("pos_weight")
    return bool(has_weights) or len(set(weights.unique().tolist()) - {0}) > 1


def _is_plain_mean(call: LossCall) -> bool:
    """Say whether a call's result is the mean of what `_losses_of` gives."""
    if call.options.get("reduction") != "mean" or call.options.get("label_smoothing"):
        return False
    if call.site.op == "nll_loss" and call["prediction"].logsumexp(1).abs().max() > 0.05:
        return False
    is_alike = call.kind == "distance" or _are_labels(call["target"])
    return is_alike and not _is_weighted(call)
