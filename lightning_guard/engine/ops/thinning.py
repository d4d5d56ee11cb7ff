"""Keep a part of each value of a large trace, in such a way that two runs still compare."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

KEPT_BYTES = 3 * 2**20
"""What one trace may keep. A step that is large enough to matter takes far more by itself."""
_FEWEST_ELEMENTS, _MOST_ELEMENTS = 256, 2**15

Shapes = Mapping[Any, torch.Size]


class Thinning:
    """Subsamples the axes that have the same length in two runs, since they hold no samples.

    Args:
        ours: The shapes that this run's values will have, by their place; `theirs` are the other's.
    """

    def __init__(self, ours: Shapes, theirs: Shapes) -> None:
        self._theirs = theirs
        share = KEPT_BYTES // (4 * max(len(ours), len(theirs), 1))
        self._most = min(max(share, _FEWEST_ELEMENTS), _MOST_ELEMENTS)

    def __call__(self, tensor: Tensor, place: Any) -> Tensor | None:
        """Return a small copy, or `None` for a large value that has no counterpart."""
        shape, twin = tensor.shape, self._theirs.get(place)
        if twin is None or len(twin) != len(shape) or tensor.layout != torch.strided:
            return tensor.clone() if shape.numel() <= self._most else None
        lengths = [max(pair) for pair in zip(shape, twin, strict=True)]
        shared = [axis for axis, length in enumerate(shape) if length == twin[axis]]
        strides = [1] * len(shape)
        while math.prod(lengths) > self._most and any(lengths[axis] > 2 for axis in shared):
            longest = max(shared, key=lengths.__getitem__)
            # Odd, so that the indices do not line up with heads, channels or tiles.
            strides[longest] = 2 * strides[longest] + 1
            lengths[longest] = max(math.ceil(shape[longest] / strides[longest]), 1)
        return tensor[tuple(slice(None, None, stride) for stride in strides)].clone()
