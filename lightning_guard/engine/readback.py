"""Bring a step's numbers from the device in one copy, and agree on them across ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.tensors.norms import stacked, to_cpu

Sections = Mapping[str, list[Tensor]]
"""Scalars by name. `losses` and `gradients` also give the figures that all ranks share."""
_DIGEST_SIZE = 5


class QueuedCopy:
    """A copy that is queued behind the device's work. A back end without events copies at once."""

    def __init__(self, tensor: Tensor) -> None:
        backend = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
        self._done = backend.Event() if backend and hasattr(backend, "Event") else None
        self._tensor = tensor.to("cpu", non_blocking=self._done is not None)
        if backend and self._done is not None:
            # The copy is queued on the tensor's device, which need not be the current one.
            has_streams = hasattr(backend, "current_stream")
            self._done.record(*[backend.current_stream(tensor.device)] if has_streams else ())

    @staticmethod
    def is_free_on(device: torch.device) -> bool:
        return hasattr(getattr(torch, device.type, None), "Event")

    @property
    def has_arrived(self) -> bool:
        return self._done is None or self._done.query()

    def read(self) -> list[float]:
        return self.on_cpu().tolist()

    def on_cpu(self) -> Tensor:
        """Return the numbers, and wait for them if they have not arrived."""
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self._tensor


class Readings(NamedTuple):
    """This rank's values by section, and figures that are the same on every rank.

    Attributes:
        is_step_finite: The losses and the gradients are finite, whatever the other sections hold.
        loss: The last one, and with several ranks the largest; `gradient_norm` likewise.
        flag: Set if any rank set it.
    """

    sections: dict[str, list[float]]
    all_finite: bool
    is_step_finite: bool
    loss: float
    gradient_norm: float
    flag: bool


class Measurements(NamedTuple):
    """One batch's scalars on the device, and how many of them each section has."""

    vector: Tensor
    sizes: dict[str, int]
    flag: bool

    @classmethod
    def of(cls, sections: Sections, flag: bool, device: torch.device) -> "Measurements":
        with torch.no_grad():
            vector = stacked([value for section in sections.values() for value in section], device)
        return cls(vector, {name: len(section) for name, section in sections.items()}, flag)


def read_now(
    earlier: Sequence[Measurements],
    sections: Sections,
    flag: bool,
    device: torch.device,
    ranks: Ranks,
) -> list[Readings]:
    """Read some earlier batches' scalars and then this one's, in one sync. A collective."""
    if not earlier and ranks.world_size == 1:
        values = to_cpu([value for section in sections.values() for value in section], device)
        return [_alone(values, {name: len(each) for name, each in sections.items()}, flag)]
    batches = [*earlier, Measurements.of(sections, flag, device)]
    parts = [batch.vector for batch in batches]
    if ranks.world_size > 1:
        parts.append(ranks.maximum(torch.cat(list(map(_digest, batches)))))
    lists = [part.tolist() for part in torch.cat(parts).cpu().split(list(map(len, parts)))]
    pairs = list(zip(lists, batches, strict=False))
    if ranks.world_size == 1:
        return [_alone(values, batch.sizes, batch.flag) for values, batch in pairs]
    readings = []
    for n, (values, batch) in enumerate(pairs):
        any_bad, step_bad, loss, norm, raised = lists[-1][n * _DIGEST_SIZE :][:_DIGEST_SIZE]
        own = _by_section(values, batch.sizes)
        readings.append(Readings(own, not any_bad, not step_bad, loss, norm, bool(raised)))
    return readings


def _by_section(values: Any, sizes: dict[str, int]) -> dict[str, Any]:
    sections, start = {}, 0
    for name, size in sizes.items():
        sections[name] = values[start : (start := start + size)]
    return sections


def _alone(values: list[float], sizes: dict[str, int], flag: bool) -> Readings:
    own = _by_section(values, sizes)
    losses, norm = own.get("losses", []), math.hypot(*own.get("gradients", ()))
    loss = losses[-1] if losses else -math.inf
    return Readings(
        own, math.isfinite(sum(values)), math.isfinite(sum(losses, norm)), loss, norm, flag
    )


def _digest(batch: Measurements) -> Tensor:
    """Reduce a batch's scalars to five numbers, since an all-reduce needs equal sizes."""
    vector, own = batch.vector, _by_section(batch.vector, batch.sizes)
    losses, norm = own.get("losses", vector[:0]), own.get("gradients", vector[:0]).norm()
    loss = losses[-1] if len(losses) else vector.new_full((), -math.inf)
    any_bad, step_bad = ~vector.isfinite().all(), ~(losses.sum() + norm).isfinite()
    parts = any_bad, step_bad, loss, norm, vector.new_full((), batch.flag)
    return torch.stack([part.float() for part in parts])
