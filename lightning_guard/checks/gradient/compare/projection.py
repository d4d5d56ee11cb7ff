"""Shrink a gradient to a few numbers for each parameter, so that no probe's gradient is kept.

A sketch is a fixed random projection. It is linear, so the sketch of a mean is the mean of the
sketches, and it roughly keeps lengths. Every element takes part: one wrong value shows.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard.compat.devices import CPU
from lightning_guard.compat.dispatch import without_modes
from lightning_guard.compat.tensors import as_real, norms, stored_indices, stored_values
from lightning_guard.engine.tensors.norms import exact_values

Sketch = np.ndarray[Any, np.dtype[np.float64]]
"""One row for each parameter."""

# Primes, so that folding does not line up with the rows of a weight.
WIDTH = 251
_SPARSE_ROWS = 61
_SPARSE_WEIGHTS = 65521
_CONDENSED = _SMALL = 4096


class Sketcher:
    """Projects the gradients of the named parameters, in the same way on every device and rank."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._rows = {name: row for row, name in enumerate(self.names)}
        self._weights: dict[torch.device, Tensor] = {}
        self._small: set[str] = set()

    def __call__(self, gradients: Mapping[str, Tensor | None]) -> Sketch:
        """Return the sketch on the CPU. A missing gradient counts as zero."""
        return self.collect({n: self.project(g) for n, g in gradients.items() if g is not None})

    def project(self, gradient: Tensor) -> Tensor:
        """Return one gradient's row, on its device and without a sync."""
        gradient = gradient.detach()
        if gradient.is_sparse:
            gradient = self._folded(gradient)
        elif gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        flat = as_real(gradient).reshape(-1).float()
        rows, rest = divmod(len(flat), WIDTH)
        if not rows:
            return torch.constant_pad_nd(flat, (0, WIDTH - rest))
        body, tail = flat.split_with_sizes((rows * WIDTH, rest))
        weights = self._random_weights(rows, flat.device)
        # With `out`, an autocast region around the caller has no effect.
        row = torch.mv(body.view(rows, WIDTH).t(), weights, out=flat.new_empty(WIDTH))
        row[:rest].add_(tail)
        return row

    def summary(self, name: str, gradient: Tensor) -> Tensor:
        """Return what `collect_summaries` needs of a gradient, without a sync."""
        is_small = gradient.layout is torch.strided and gradient.numel() <= _SMALL
        if is_small and type(gradient) is Tensor and gradient.dtype is torch.float32:
            self._small.add(name)
            return gradient.clone()  # the active modes ignore this op
        self._small.discard(name)
        with without_modes():  # they would take our own ops for the step's
            [norm] = norms([as_real(exact_values(gradient))])
            return torch.cat([self.project(gradient), norm.float().view(1)])

    def collect_summaries(self, summaries: Mapping[str, Tensor]) -> Sketch:
        """Return the sketch, with the exact norms in a further column.

        Small gradients are projected together, since a model may have thousands of them.
        """
        large = {name: row for name, row in summaries.items() if name not in self._small}
        sketch, by_size = self.collect(large, WIDTH + 1), defaultdict(list)
        for name in summaries.keys() & self._small & self._rows.keys():
            by_size[summaries[name].shape, summaries[name].device].append(name)
        for names in by_size.values():
            flat = torch.stack([summaries[name] for name in names]).detach().cpu().numpy()
            rows, rest = divmod(flat[0].size, WIDTH)
            flat = flat.reshape(len(names), flat[0].size).astype(np.float64)
            body = flat[:, : rows * WIDTH].reshape(len(names), rows, WIDTH)
            places = [self._rows[name] for name in names]
            with np.errstate(invalid="ignore"):
                sketch[places, :WIDTH] = self._random_weights(rows, CPU).numpy() @ body
                sketch[places, :rest] += flat[:, rows * WIDTH :]
            sketch[places, WIDTH] = lengths(flat)
        return sketch

    def collect(self, rows: Mapping[str, Tensor], width: int = WIDTH) -> Sketch:
        """Bring projected rows to the CPU, with one sync."""
        sketch = np.zeros((len(self.names), width))
        if known := [name for name in rows if name in self._rows]:
            device = rows[known[0]].device
            stacked = torch.stack([rows[name].to(device) for name in known])
            sketch[[self._rows[name] for name in known]] = stacked.cpu().numpy()
        return sketch

    def _folded(self, gradient: Tensor) -> Tensor:
        """Add a sparse gradient's rows into a few dense ones, which also sums duplicates."""
        positions, *further = stored_indices(gradient)
        for index, length in zip(further, gradient.shape[1:], strict=False):
            positions = positions * length + index
        values = stored_values(gradient).float()
        values = values.reshape(len(values), math.prod(values.shape[1:]))
        weights = self._random_weights(_SPARSE_WEIGHTS, values.device)[positions % _SPARSE_WEIGHTS]
        folded = values.new_zeros(_SPARSE_ROWS, values.shape[1])
        return folded.index_add_(0, positions % _SPARSE_ROWS, values * weights[:, None])

    def _random_weights(self, count: int, device: torch.device) -> Tensor:
        weights = self._weights.get(device)
        if weights is None or len(weights) < count:
            # A longer draw starts with the shorter one. Signs alone would cancel equal rows.
            draws = np.random.default_rng(0).uniform(-0.7, 0.7, 2 * count)
            values = (draws + np.copysign(0.63, draws)).astype(np.float32)
            weights = self._weights[device] = torch.from_numpy(values).to(device)
        return weights[:count]


def condensed(sketch: Sketch) -> Sketch:
    """Project again, to a few thousand numbers however many parameters there are.

    This too is linear and keeps lengths, but it no longer tells the parameters apart.
    """
    flat = sketch.reshape(-1)
    if len(flat) <= _CONDENSED:
        return flat
    draws = np.random.default_rng(0).integers(2 * _CONDENSED, size=len(flat))
    signed = np.where(draws % 2, flat, -flat)
    return np.bincount(draws // 2, signed, _CONDENSED).astype(np.float64)


def lengths(sketch: Sketch) -> Sketch:
    """Return each parameter's norm."""
    return np.sqrt(np.einsum("...i,...i->...", sketch, sketch))
