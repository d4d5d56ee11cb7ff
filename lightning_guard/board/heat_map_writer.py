"""A number for each layer over a whole run, in bounded space, for the Guard tab's heat maps."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_guard.board import heat_map_tiles
from lightning_guard.board.heat_map_tiles import COLUMNS, GRADIENTS, NO_GRADIENT, TILE_COLUMNS
from lightning_guard.findings.outputs import Outputs

# A refresh waits for both, so the event file grows with the logarithm of the run's length.
REFRESH_SECONDS = 5.0
REFRESH_GROWTH = 0.02
_MOST_LAYOUTS = 16
# NumPy takes about as long to enter this many steps as one.
_MOST_WAITING = 64


class _MapRows(NamedTuple):
    """Where one list of parameters goes in the map."""

    rows: NDArray[np.intp]  # one for each layer
    layers: NDArray[np.intp]  # for each parameter, an index into `rows`


class LayerHistory:
    """A map of layers by steps, whose columns double in width whenever it is full.

    A cell holds the largest norm of its steps, so a spike or a NaN of one step stays visible.

    Args:
        layers: Returns the rows to have even without a norm, each with why it is not trained.
    """

    def __init__(
        self,
        outputs: Outputs,
        name: str = GRADIENTS,
        least_width: int = 1,
        layers: Callable[[], Mapping[str, str | None]] = dict,
    ) -> None:
        self._layers = layers
        self._outputs, self._name, self._least_width = outputs, name, least_width
        self._rows: dict[str, int] = {}
        self._layouts: dict[tuple[str, ...], _MapRows] = {}
        self._names: Sequence[str] = ()
        self._written_at = monotonic()
        self._restart(None)

    def _restart(self, step: int | None) -> None:
        for layer in () if step is None else self._layers():
            self._rows.setdefault(layer, len(self._rows))
        self._grid = np.full((COLUMNS, len(self._rows)), NO_GRADIENT)
        self._first_step, self._last_step = step, step or 0
        self._waiting: list[tuple[int, Sequence[float]]] = []
        self._width = self._least_width
        self._edition = _new_edition()
        self._indexed: tuple[str | None, int] = None, 0
        self._written_age, self._unwritten = 0, False

    def add(self, step: int, names: Sequence[str], norms: Sequence[float]) -> None:
        """Take one step's norm for each named parameter, and write now and then.

        Args:
            step: The step at which Lightning logs, so that the map lines up with the scalars.
        """
        if not len(names):
            return
        if self._first_step is None or step < self._last_step:  # the Tuner rewinds, for one
            self._restart(step)
        assert self._first_step is not None
        if names is not self._names or len(self._waiting) >= _MOST_WAITING:
            self._enter_waiting()
            self._names = names
        age = step - self._first_step
        self._waiting.append((age, norms))
        self._last_step, self._unwritten = step, True
        grown = age >= self._written_age * (1 + REFRESH_GROWTH)
        if grown and monotonic() - self._written_at >= REFRESH_SECONDS:
            self.write()

    def write(self) -> None:
        """Hand the tab whatever changed since the last call."""
        if self._first_step is None or not self._unwritten:
            return
        self._enter_waiting()
        age = self._last_step - self._first_step
        used = self._grid[: age // self._width + 1]
        is_new_edition = self._indexed[0] != self._edition
        changed_from = 0 if is_new_edition else self._written_age // self._width
        for number in range(changed_from // TILE_COLUMNS, (len(used) - 1) // TILE_COLUMNS + 1):
            tile = {
                "edition": self._edition,
                "layers": len(self._rows),
                "last_step": self._last_step,
                "cells": heat_map_tiles.encode(used[number * TILE_COLUMNS :][:TILE_COLUMNS]),
            }
            self._outputs.record(heat_map_tiles.tile_name(self._name, number), tile)
        if self._indexed != (self._edition, len(self._rows)):
            self._indexed = self._edition, len(self._rows)
            index = {
                "edition": self._edition,
                "names": list(self._rows),
                "untrained": {layer: why for layer, why in self._layers().items() if why},
                "first_step": self._first_step,
                "steps_per_column": self._width,
            }
            self._outputs.record(self._name, index)
        self._written_age, self._written_at, self._unwritten = age, monotonic(), False

    def _enter_waiting(self) -> None:
        if not self._waiting:
            return
        ages, steps = zip(*self._waiting, strict=True)
        self._waiting = []
        rows, layers = self._layout(tuple(self._names))
        while ages[-1] >= COLUMNS * self._width:
            self._pool()
        columns, starts = np.unique(np.array(ages) // self._width, return_index=True)
        norms = np.fromiter(chain.from_iterable(steps), np.float64, len(ages) * len(layers))
        owners = np.arange(len(ages))[:, None] * len(rows) + layers
        cells = np.ix_(columns, rows)
        with np.errstate(all="ignore"):
            squares = np.bincount(owners.ravel(), np.square(norms)).reshape(len(ages), -1)
            peaks = np.sqrt(np.maximum.reduceat(squares, starts))
            self._grid[cells] = np.maximum(self._grid[cells], peaks)

    def _pool(self) -> None:
        self._grid[: COLUMNS // 2] = np.maximum(self._grid[0::2], self._grid[1::2])
        self._grid[COLUMNS // 2 :] = NO_GRADIENT
        self._width *= 2
        self._edition = _new_edition()

    def _layout(self, names: tuple[str, ...]) -> _MapRows:
        if (layout := self._layouts.get(names)) is not None:
            return layout
        rows = np.array([self._rows.setdefault(layer_of(name), len(self._rows)) for name in names])
        if added := len(self._rows) - self._grid.shape[1]:
            self._grid = np.pad(self._grid, ((0, 0), (0, added)), constant_values=NO_GRADIENT)
        if len(self._layouts) >= _MOST_LAYOUTS:  # routed experts can give a new set on every step
            self._layouts.clear()
        layout = self._layouts[names] = _MapRows(*np.unique(rows, return_inverse=True))
        return layout


def layer_of(parameter: str) -> str:
    """Return the row of a parameter: a weight and its bias share one.

    >>> [layer_of(name) for name in ("net.0.weight", "net.0.bias", "net.cls_token", "bias")]
    ['net.0', 'net.0', 'net.cls_token', 'bias']
    """
    owner, _, leaf = parameter.rpartition(".")
    return owner if owner and leaf in ("weight", "bias") else parameter


def _new_edition() -> str:
    return uuid.uuid4().hex[:12]
