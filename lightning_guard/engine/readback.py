"""Bring a step's numbers from the device in one copy, and agree on them across ranks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.engine.ranks import AllRanksKnow, Ranks
from lightning_guard.engine.tensors.norms import stacked, to_cpu

Sections = Mapping[str, list[Tensor]]
"""Scalars by name. `losses` and `gradients` also give the figures that all ranks share."""
_DIGEST_SIZE = 6


class QueuedCopy:
    """A copy that is queued behind the device's work. A back end without events copies at once."""

    def __init__(self, tensor: Tensor) -> None:
        backend = None if tensor.is_cpu else getattr(torch, tensor.device.type, None)
        self._done = backend.Event() if backend and hasattr(backend, "Event") else None
        self._tensor = tensor.to("cpu", non_blocking=self._done is not None)
        if self._done is not None:
            self._done.record()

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


class Bounds(NamedTuple):
    """The largest ordinary loss and unscaled gradient norm. Neither is ordinary at 0."""

    loss: float
    gradient_norm: float


class Readback:
    """Some batches' scalars on their way to the CPU. Making one is a collective.

    Attributes:
        alarm: With `bounds`, a float32 on the device: 1 if any rank's scalars are not ordinary.
    """

    def __init__(
        self, batches: Sequence[Measurements], ranks: Ranks, bounds: Bounds | None = None
    ) -> None:
        self._batches, self._ranks = batches, ranks
        parts = [batch.vector for batch in batches]
        if bounds or ranks.world_size > 1:
            parts.append(ranks.maximum(torch.cat([_digest(batch, bounds) for batch in batches])))
        if bounds:
            self.alarm = parts[-1][_DIGEST_SIZE - 1 :: _DIGEST_SIZE].amax()
        self._sizes, self._copy = list(map(len, parts)), QueuedCopy(torch.cat(parts))

    def has_alarm(self) -> bool:
        """Wait for the scalars, and read `alarm`."""
        return any(self._digests()[_DIGEST_SIZE - 1 :: _DIGEST_SIZE])

    def is_finite(self) -> bool:
        """Wait for the scalars, and say whether all ranks' are finite."""
        return not any(self._digests()[::_DIGEST_SIZE])

    def result(self) -> list[Readings]:
        """Wait for the scalars."""
        lists = [part.tolist() for part in self._copy.on_cpu().split(self._sizes)]
        pairs = list(zip(lists, self._batches, strict=False))
        if self._ranks.world_size == 1:
            return [_alone(values, batch.sizes, batch.flag) for values, batch in pairs]
        readings = []
        for n, (values, batch) in enumerate(pairs):
            any_bad, loss, norm, raised, has_failed, _ = lists[-1][n * _DIGEST_SIZE :][
                :_DIGEST_SIZE
            ]
            if has_failed:
                raise AllRanksKnow(self._ranks.failure() or "on another rank")
            own = _by_section(values, batch.sizes)
            readings.append(Readings(own, not any_bad, loss, norm, bool(raised)))
        return readings

    def _digests(self) -> list[float]:
        return self._copy.on_cpu()[-self._sizes[-1] :].tolist()


def read_now(
    earlier: Sequence[Measurements],
    sections: Sections,
    flag: bool,
    device: torch.device,
    ranks: Ranks,
) -> list[Readings]:
    """Read some earlier batches' scalars and then this one's, in one sync. A collective."""
    if earlier or ranks.world_size > 1:
        return Readback([*earlier, Measurements.of(sections, flag, device)], ranks).result()
    values = to_cpu([value for section in sections.values() for value in section], device)
    return [_alone(values, {name: len(each) for name, each in sections.items()}, flag)]


def announce_failure(device: torch.device, ranks: Ranks, earlier: int) -> None:
    """Take this rank's place in the others' readback of so many earlier batches, a last time."""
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


def _digest(batch: Measurements, bounds: Bounds | None) -> Tensor:
    """Reduce a rank's readings to a size that all ranks share, whatever each of them measured."""
    vector, own = batch.vector, _by_section(batch.vector, batch.sizes)
    loss = own["losses"][-1] if batch.sizes.get("losses") else vector.new_full((), -math.inf)
    is_bad, norm = ~vector.isfinite().all(), own.get("gradients", vector[:0]).norm()
    alarm = has_failed = vector.new_zeros(())
    if bounds:
        unscaled = norm / own["scale"][0] if "scale" in own else norm
        is_high = (loss > bounds.loss) | (unscaled > bounds.gradient_norm)
        alarm = is_bad | is_high | (loss == 0) | (norm == 0)
    parts = is_bad, loss, norm, vector.new_full((), batch.flag), has_failed, alarm
    return torch.stack([part.float() for part in parts])
