"""How a heat map travels through event files.

The map is cut into tiles of a few columns, each a record of its own, so that a refresh writes the
newest tile and not the whole map. Cells are bfloat16: two bytes that keep float32's range, NaN and
infinity. The record under the map's own name lists the rows, and says which edition of the tiles is
current.
"""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

HEAT_MAPS = GRADIENTS, UPDATES = "layers", "updates"
"""The maps' names: gradient norms, and update size over weight size."""
COLUMNS = 256
TILE_COLUMNS = 8
NO_GRADIENT = -1.0  # below every norm, so that pooling by maximum needs no special case

Grid = NDArray[np.float64]
_LARGEST = 3.38e38  # still finite in bfloat16


def tile_name(name: str, number: int) -> str:
    return f"{name}/{number}"


def encode(cells: Grid) -> str:
    """Return cells as base64 of little-endian bfloat16.

    >>> decode(encode(np.array([0.5, 1001.0, np.inf, np.nan]))).tolist()
    [0.5, 1000.0, inf, nan]
    """
    in_range = np.where(np.isfinite(cells), np.minimum(cells, _LARGEST), cells)
    bits = np.where(np.isnan(cells), np.nan, in_range).astype(np.float32).view(np.uint32)
    return base64.b64encode(((bits + 0x8000) >> 16).astype("<u2").tobytes()).decode()


def decode(text: str) -> Grid:
    bits = np.frombuffer(base64.b64decode(text), "<u2").astype(np.uint32) << 16
    return bits.view(np.float32).astype(np.float64)


def assemble(records: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any] | None:
    """Join the current tiles into one map, column after column, or return `None` without any."""
    if (index := records.get(name)) is None:
        return None
    grid = np.full((COLUMNS, len(index["names"])), NO_GRADIENT)
    columns, last_step = 0, index["first_step"]
    for number in range(COLUMNS // TILE_COLUMNS):
        tile = records.get(tile_name(name, number))
        if tile is None or tile["edition"] != index["edition"]:
            continue
        cells = decode(tile["cells"]).reshape(-1, tile["layers"])[:, : grid.shape[1]]
        start = number * TILE_COLUMNS
        columns, last_step = start + len(cells), tile["last_step"]
        grid[start:columns, : cells.shape[1]] = cells
    if not columns:
        return None
    return {
        "names": index["names"],
        "untrained": index.get("untrained", {}),
        "first_step": index["first_step"],
        "last_step": last_step,
        "steps_per_column": index["steps_per_column"],
        "cells": encode(grid[:columns]),
    }
