"""Values and tensors in a few words."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lightning_guard.engine.tensors.finite import pieces
from lightning_guard.engine.tensors.norms import exact_values


def spell(value: Any) -> str:
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.6g}"
    return f"{value:.6g}" if isinstance(value, complex) else str(value)


def spell_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_tensor(tensor: Tensor) -> str:
    """Return a tensor's dtype, shape and range.

    >>> describe_tensor(torch.tensor([0.5, float("nan"), -2.0]))
    'float32[3] from -2 to 0.5, 1 NaN'
    """
    text = f"{spell_dtype(tensor.dtype)}{list(tensor.shape)}"
    values = exact_values(tensor)
    low, high, counts = math.inf, -math.inf, Counter[str]()
    for piece in pieces(values):
        piece = piece.abs() if piece.is_complex() else piece
        if (finite := piece.flatten()[piece.isfinite().flatten()]).numel():
            low, high = min(finite.min().item(), low), max(finite.max().item(), high)
        masks = {"NaN": piece.isnan(), "inf": piece == math.inf, "-inf": piece == -math.inf}
        counts.update({label: int(mask.sum()) for label, mask in masks.items()})
    if low <= high:
        first, last = spell(low), spell(high)
        text += f" all {first}" if first == last else f" from {first} to {last}"
    return text + "".join(f", {count} {label}" for label, count in counts.items() if count)
