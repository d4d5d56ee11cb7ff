"""Compare a value from a batch with the same value from some of its samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from lightning_guard.engine.ops.graph import Value

_MOST_INTERLEAVED = 16
_MOST_ROWS_MATCHED = 512


class Relation(Enum):
    SAME = auto()
    """The shared samples have the same values."""
    POOLED = auto()
    """It has no axis for samples, and differs."""
    CLOSE = auto()
    """The shared samples differ slightly, or by one factor for all."""
    MOVED = auto()
    """The shared samples have the same values, in other places."""
    MIXED = auto()
    """The shared samples have other values."""
    PAIRWISE = auto()
    """It has an entry for each pair of samples."""
    UNKNOWN = auto()


def numbers(value: Value) -> Tensor | None:
    """Return a value as dense real numbers on the CPU."""
    tensor = value.tensor
    if tensor is None or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    tensor = tensor.cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense() if tensor.numel() < 2**24 else tensor.sum(0).to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def distance(first: Tensor, second: Tensor) -> float:
    """Return the relative difference. Masks such as -inf count only where the two differ."""
    first, second = first.double(), second.double()
    is_mask = ((first == second) & (first.abs() >= 1e9)) | (first.isnan() & second.isnan())
    first, second = first.masked_fill(is_mask, 0), second.masked_fill(is_mask, 0)
    gap = (first - second).norm() / torch.maximum(first.norm(), second.norm()).clamp(min=1e-300)
    return float(gap.nan_to_num(nan=torch.inf))


@dataclass(frozen=True)
class Comparison:
    """Relates the values of a run on `whole` samples to those of a run on `part` of them.

    Attributes:
        at_end: The part is the last samples rather than the first.
        backward_factor: What a sample's gradient is expected to be multiplied by in the whole.
    """

    whole: int
    part: int
    tolerance: float
    at_end: bool = False
    backward_factor: float = 1.0

    def __call__(self, ours: Value, theirs: Value) -> Relation:
        call = ours.call
        is_weight = ours.static and call and (call.is_view or call.name == "_to_copy")
        if is_weight and theirs.static and ours.shape == theirs.shape:
            return Relation.SAME  # no need to read what may be large
        large, small = numbers(ours), numbers(theirs)
        if large is None or small is None:
            return Relation.UNKNOWN
        if large.shape == small.shape:
            return Relation.SAME if distance(large, small) <= self.tolerance else Relation.POOLED
        if large.ndim == small.ndim + 1 and self.part == 1 and self.whole in large.shape:
            small = small.unsqueeze(list(large.shape).index(self.whole))  # after `squeeze()`
        if large.ndim != small.ndim or any(map(int.__lt__, large.shape, small.shape)):
            return Relation.UNKNOWN
        grown = [(n, a, b) for n, (a, b) in enumerate(zip(large.shape, small.shape, strict=True))]
        grown = [(n, a, b) for n, a, b in grown if a != b]
        axes = [n for n, a, b in grown if a * self.part == b * self.whole and b % self.part == 0]
        if len(axes) > 1 or any(a * self.part**2 == b * self.whole**2 for _, a, b in grown):
            return Relation.PAIRWISE
        if call and call.site.backward:
            small = small * self.backward_factor
        for axis, length, kept in grown:  # padding, or the samples' elements end to end
            if axis not in axes:
                large = large.narrow(axis, length - kept if self.at_end and not axes else 0, kept)
        if not axes:
            return Relation.SAME if distance(large, small) <= self.tolerance else Relation.UNKNOWN
        return self._along(axes[0], large, small)

    def merged_axis(self, ours: Value, theirs: Value) -> tuple[int, int] | None:
        """Return the length of the axis with the samples, and how often it runs through them."""
        large, small, axes = numbers(ours), numbers(theirs), self.sample_axes(ours, theirs)
        if large is None or small is None or len(axes) != 1 or large.shape[axes[0]] % self.whole:
            return None
        for rounds, shared in self._shared_samples(axes[0], large):
            if shared.shape == small.shape and distance(shared, small) <= self.tolerance:
                return large.shape[axes[0]], rounds
        return None

    def sample_axes(self, ours: Value, theirs: Value) -> list[int]:
        """Return the axes that grow in proportion to the batch."""
        pairs = enumerate(zip(ours.shape, theirs.shape, strict=False))
        return [n for n, (a, b) in pairs if a != b and a * self.part == b * self.whole]

    def _along(self, axis: int, large: Tensor, small: Tensor) -> Relation:
        clear = min(50 * self.tolerance, max(0.01, 3 * self.tolerance))
        relation = Relation.MIXED
        for _, shared in self._shared_samples(axis, large):
            gap = distance(shared, small)
            if gap <= self.tolerance:
                return Relation.SAME
            if gap <= clear or distance(_unit(shared), _unit(small)) <= self.tolerance:
                relation = Relation.CLOSE
        if relation is Relation.MIXED and large.shape[axis] <= _MOST_ROWS_MATCHED:
            rows, wanted = (t.movedim(axis, 0).unsqueeze(-1).flatten(1) for t in (large, small))
            gaps = torch.cdist(wanted.double(), rows.double()).amin(dim=1)
            if gaps.norm() <= self.tolerance * wanted.double().norm():
                return Relation.MOVED
        return relation

    def _shared_samples(self, axis: int, large: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield the part's samples for each way in which an axis can merge samples with others."""
        merged = large.shape[axis] // self.whole
        small_factors = [n for n in range(1, _MOST_INTERLEAVED + 1) if merged % n == 0]
        start = self.whole - self.part if self.at_end else 0
        factors = [1, merged, *small_factors, *(merged // n for n in small_factors)]
        for outer in dict.fromkeys(factors):
            split = large.unflatten(axis, (outer, self.whole, merged // outer))
            yield outer, split.narrow(axis + 1, start, self.part).flatten(axis, axis + 2)


def _unit(tensor: Tensor) -> Tensor:
    return tensor.double() / tensor.double().norm().clamp(min=1e-300)
