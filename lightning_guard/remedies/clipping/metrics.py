"""What one clipping did, as numbers that stay on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_guard.compat.tensors import local_part
from lightning_guard.engine.tensors.norms import measure
from lightning_guard.remedies.clipping.group_rules import ClippingRule
from lightning_guard.remedies.clipping.sparse import entries_of

Reading = dict[str, Tensor]
_MOST_WAITING = 1024


@torch.no_grad()
def norm_reading(parameters: Sequence[Tensor], scale: Tensor | None) -> Reading:
    """Measure gradients that nothing of ours clips, and leave them exactly as they are."""
    entries = _entries(parameters)
    if not entries:
        return {}
    norm = _norm(entries)
    return {_prefix(parameters) + "norm_before": norm if scale is None else norm / scale}


@dataclass
class Tally:
    """Sums over the portions of one optimizer: call `before`, clip, then call `after` for each."""

    norms_before: list[Tensor] = field(default_factory=list)
    norms_after: list[Tensor] = field(default_factory=list)
    clipped: list[Tensor] = field(default_factory=list)
    entries: int = 0
    prefix: str = ""
    # The norms over all ranks, where clipping has worked them out anyway.
    whole_before: list[Tensor] = field(default_factory=list)
    whole_after: list[Tensor] = field(default_factory=list)

    @torch.no_grad()
    def before(self, parameters: Sequence[Tensor], rule: ClippingRule) -> None:
        entries = _entries(parameters)
        self.norms_before.append(_norm(entries))
        self.prefix = self.prefix or _prefix(parameters)
        if rule.algorithm == "value" and rule.limit > 0:
            for values in entries:  # `abs` would copy the values
                self.clipped.append((values > rule.limit).count_nonzero())
                self.clipped.append((values < -rule.limit).count_nonzero())

    @torch.no_grad()
    def after(
        self, parameters: Sequence[Tensor], rule: ClippingRule, total_norm: Tensor | None
    ) -> None:
        entries, before = _entries(parameters), self.norms_before[-1]
        count = sum(values.numel() for values in entries)
        self.entries += count
        self.norms_after.append(_norm(entries) if rule.limit > 0 else before)
        if total_norm is not None:
            self.clipped.append((self.norms_after[-1] != before) * count)
            if _is_replicated(total_norm):
                self.whole_before.append(local_part(total_norm))
                self.whole_after.append(local_part(total_norm).clamp(max=rule.limit))

    def reading(self) -> Reading:
        if not self.entries:
            return {}
        before, after = _joint_norm(self.norms_before), _joint_norm(self.norms_after)
        clipped = _stacked([torch.zeros_like(before), *self.clipped]).sum()
        fraction = {"clipped_fraction": clipped / self.entries}
        if len(self.whole_before) == len(self.norms_before):
            before, after = _joint_norm(self.whole_before), _joint_norm(self.whole_after)
            return {"norm_before": before, "norm_after": after} | fraction
        local = {"norm_before": before, "norm_after": after} | fraction
        return {self.prefix + name: value for name, value in local.items()}


class Peaks:
    """The largest finite norms since the last reading, from those that clipping by norm returns.

    They wait as they are, so a step between two readings runs no op of ours.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[float, ...], list[Tensor]] = {}  # by the portions' limits
        self._largest: list[Tensor] = []

    def add(self, portions: Sequence[tuple[ClippingRule, Tensor | None]]) -> None:
        """Take each portion's norm before clipping, unless some portion's is unknown."""
        norms = [local_part(n) for _, n in portions if n is not None and _is_whole(n)]
        if norms and len(norms) == len(portions):
            waiting = self._waiting.setdefault(tuple(rule.limit for rule, _ in portions), [])
            waiting += norms
            if len(waiting) >= _MOST_WAITING:
                self._reduce()

    def reading(self) -> Reading:
        self._reduce()
        if not self._largest:
            return {}
        largest = self._largest.pop()
        before, after = largest.masked_fill(largest < 0, math.nan)
        return {"norm_before_max": before, "norm_after_max": after}

    @torch.no_grad()
    def _reduce(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for limits, norms in waiting.items():
            before = _stacked(norms).view(-1, len(limits)).T
            after = torch.stack([before[n].clamp(max=limit) for n, limit in enumerate(limits)])
            steps = torch.linalg.vector_norm(torch.stack([before, after]), dim=1)
            self._largest.append(steps.where(steps[0].isfinite(), -1).amax(dim=1))
        if self._largest:
            self._largest = [_stacked(self._largest).amax(dim=0)]


def _entries(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [entries_of(parameter.grad) for parameter in parameters if parameter.grad is not None]


def _norm(entries: Sequence[Tensor]) -> Tensor:
    return _joint_norm(measure(dict(enumerate(entries))).norms)


def _joint_norm(parts: Sequence[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(_stacked(parts))


def _stacked(numbers: Sequence[Tensor]) -> Tensor:
    return torch.stack([number.to(numbers[0].device, torch.float32) for number in numbers])


def _prefix(parameters: Sequence[Tensor]) -> str:
    """Mark figures that cover only this rank's shards, since the whole would take a collective."""
    gradients = (parameter.grad for parameter in parameters if parameter.grad is not None)
    return "shard_" if any(local_part(g).shape != g.shape for g in gradients) else ""


def _is_whole(norm: Tensor) -> bool:
    return not hasattr(norm, "placements") or _is_replicated(norm)


def _is_replicated(tensor: Tensor) -> bool:
    """Say whether this is a DTensor that every rank holds in full."""
    placements = getattr(tensor, "placements", ())
    return bool(placements) and all(placement.is_replicate() for placement in placements)
