"""Bring numbers from the device to the CPU in one sync a step, and agree on them across ranks."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ranks import AllRanksKnow, Ranks
from lightning_guard.engine.tensors.norms import stacked, to_cpu


class PendingRead:
    """Numbers that wait on the device for the next `Readback.read`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def has_arrived(self) -> bool:
        return self.tensor.is_cpu

    def read(self) -> list[float]:
        return self.on_cpu().tolist()

    def on_cpu(self) -> Tensor:
        """Return the numbers, and wait for them if they have not arrived."""
        return self.tensor.cpu()


class QueuedCopy(PendingRead):
    """A copy that is queued behind the device's work. A back end without events copies at once."""

    def __init__(self, tensor: Tensor) -> None:
        backend = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
        self._done = backend.Event() if backend and hasattr(backend, "Event") else None
        super().__init__(tensor.to("cpu", non_blocking=self._done is not None))
        if self._done is not None:
            self._done.record()

    @staticmethod
    def is_free_on(device: torch.device) -> bool:
        return hasattr(getattr(torch, device.type, None), "Event")

    @property
    def has_arrived(self) -> bool:
        return self._done is None or self._done.query()

    def on_cpu(self) -> Tensor:
        if self._done is not None and not self._done.query():
            self._done.synchronize()
        return self.tensor


class Readings(NamedTuple):
    """This rank's values by section, and figures that are the same on every rank.

    Attributes:
        loss: The last one, and with several ranks the largest; `gradient_norm` likewise.
        flag: Set if any rank set it.
    """

    sections: dict[str, list[float]]
    all_finite: bool
    loss: float
    gradient_norm: float
    flag: bool


class Readback:
    """The one sync of a step, which takes along whatever else has been requested."""

    def __init__(self) -> None:
        self._pending: list[PendingRead] | None = None

    @contextmanager
    def on_every_step(self) -> Iterator[None]:
        """Promise a `read` on every step."""
        self._pending = []
        try:
            yield
        finally:
            self._pending = None

    def request(self, numbers: Tensor) -> PendingRead:
        """Start bringing a vector to the CPU, without a sync of its own."""
        if self._pending is None or numbers.is_cpu:
            return QueuedCopy(numbers)
        self._pending.append(pending := PendingRead(numbers))
        return pending

    def read(
        self, sections: Mapping[str, list[Tensor]], flag: bool, device: torch.device, ranks: Ranks
    ) -> Readings:
        """Read scalars; `losses` and `gradients` also give the shared figures. A collective."""
        scalars = [value for section in sections.values() for value in section]
        if ranks.world_size > 1 or self._pending:
            with torch.no_grad():
                vector = stacked(scalars, device)
                if ranks.world_size > 1:
                    digest = _digest(vector, sections, has_failed=False, flag=flag)
                    vector = torch.cat([vector, ranks.maximum(digest)])
                values = self._read_with_pending(vector)
        else:
            values = to_cpu(scalars, device)
        local, start = {}, 0
        for name, section in sections.items():
            local[name] = values[start : (start := start + len(section))]
        if ranks.world_size > 1:
            any_bad, loss, norm, has_failed, raised = values[start:]
            if has_failed:
                raise AllRanksKnow(ranks.failure() or "on another rank")
            return Readings(local, not any_bad, loss, norm, bool(raised))
        loss = (local.get("losses") or [-math.inf])[-1]
        norm = math.hypot(*local.get("gradients", ()))
        return Readings(local, math.isfinite(sum(values)), loss, norm, flag)

    def _read_with_pending(self, vector: Tensor) -> list[float]:
        pending = self._pending or []
        parts = [vector, *(each.tensor.to(vector.device) for each in pending)]
        own, *others = torch.cat(parts).cpu().split([len(part) for part in parts])
        for each, numbers in zip(pending, others, strict=True):
            each.tensor = numbers
        pending.clear()
        return own.tolist()


def announce_failure(device: torch.device, ranks: Ranks) -> None:
    """Take this rank's place in the others' `read`, for the last time."""
    ranks.maximum(_digest(torch.zeros(0, device=device), {}, has_failed=True, flag=False))


def _digest(
    vector: Tensor, sections: Mapping[str, list[Tensor]], *, has_failed: bool, flag: bool
) -> Tensor:
    """Reduce a rank's readings to a size that all ranks share, whatever each of them measured."""
    losses = sections.get("losses") or [vector.new_full((), -math.inf)]
    norm = stacked(sections.get("gradients", []), vector.device).norm()
    parts = [~vector.isfinite().all(), losses[-1].to(vector.device), norm]
    parts += [vector.new_full((), each) for each in (has_failed, flag)]
    return torch.stack([part.float() for part in parts])
