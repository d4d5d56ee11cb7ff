"""Bring numbers from the device to the CPU in one sync a step, and agree on them across ranks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ranks import AllRanksKnow, Ranks
from lightning_guard.engine.tensors.norms import stacked, to_cpu

Sections = Mapping[str, list[Tensor]]
"""Scalars by name. `losses` and `gradients` also give the figures that all ranks share."""
_DIGEST_SIZE = 5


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
        self,
        earlier: Sequence[Measurements],
        sections: Sections,
        flag: bool,
        device: torch.device,
        ranks: Ranks,
    ) -> list[Readings]:
        """Read some earlier batches' scalars and then this one's. A collective."""
        if not (earlier or self._pending or ranks.world_size > 1):
            values = to_cpu([value for section in sections.values() for value in section], device)
            return [_alone(values, {name: len(each) for name, each in sections.items()}, flag)]
        batches = [*earlier, Measurements.of(sections, flag, device)]
        vectors = [batch.vector for batch in batches]
        if ranks.world_size > 1:
            vectors.append(ranks.maximum(torch.cat([_digest(batch) for batch in batches])))
        lists = self._read_with_pending(vectors)
        if ranks.world_size == 1:
            pairs = zip(lists, batches, strict=True)
            return [_alone(values, batch.sizes, batch.flag) for values, batch in pairs]
        digests, readings = lists.pop(), []
        for n, (values, batch) in enumerate(zip(lists, batches, strict=True)):
            any_bad, loss, norm, raised, has_failed = digests[n * _DIGEST_SIZE :][:_DIGEST_SIZE]
            if has_failed:
                raise AllRanksKnow(ranks.failure() or "on another rank")
            own = _by_section(values, batch.sizes)
            readings.append(Readings(own, not any_bad, loss, norm, bool(raised)))
        return readings

    def _read_with_pending(self, vectors: list[Tensor]) -> list[list[float]]:
        pending = self._pending or []
        parts = [*vectors, *(each.tensor.to(vectors[0].device) for each in pending)]
        with torch.no_grad():
            arrived = torch.cat(parts).cpu().split([len(part) for part in parts])
        for each, numbers in zip(pending, arrived[len(vectors) :], strict=True):
            each.tensor = numbers
        pending.clear()
        return [numbers.tolist() for numbers in arrived[: len(vectors)]]


def announce_failure(device: torch.device, ranks: Ranks, earlier: int) -> None:
    """Take this rank's place in the others' `read` of so many earlier batches, for a last time."""
    ranks.maximum(torch.ones(_DIGEST_SIZE * (earlier + 1), device=device, dtype=torch.float32))


def _by_section(values: Any, sizes: dict[str, int]) -> dict[str, Any]:
    sections, start = {}, 0
    for name, size in sizes.items():
        sections[name] = values[start : (start := start + size)]
    return sections


def _alone(values: list[float], sizes: dict[str, int], flag: bool) -> Readings:
    own = _by_section(values, sizes)
    loss = (own.get("losses") or [-math.inf])[-1]
    norm = math.hypot(*own.get("gradients", ()))
    return Readings(own, math.isfinite(sum(values)), loss, norm, flag)


def _digest(batch: Measurements) -> Tensor:
    """Reduce a rank's readings to a size that all ranks share, whatever each of them measured."""
    vector, own = batch.vector, _by_section(batch.vector, batch.sizes)
    loss = own["losses"][-1] if batch.sizes.get("losses") else vector.new_full((), -math.inf)
    parts = [~vector.isfinite().all(), loss, own.get("gradients", vector[:0]).norm()]
    parts += [vector.new_full((), each) for each in (batch.flag, False)]  # nor has it failed
    return torch.stack([part.float() for part in parts])
