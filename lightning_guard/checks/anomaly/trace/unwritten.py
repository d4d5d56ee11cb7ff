"""Tell a NaN that `torch.empty` found in memory from one that a kernel has written there.

Triton and CUDA extensions fill such tensors through raw pointers, which no dispatch mode sees. So
whatever is not finite in a new one is replaced by a NaN that arithmetic does not make.
"""

import math

import torch
from torch import Tensor

from lightning_guard.engine.tensors.finite import pieces

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PAYLOAD = 0b10101  # fits the seven bits of bfloat16's mantissa


def mark_unwritten(tensor: Tensor) -> None:
    for values, bits, mark in _parts(tensor):
        bits.masked_fill_(~values.isfinite(), mark)


def is_only_unwritten(tensor: Tensor) -> bool:
    """Say whether all that is not finite in a tensor still has the mark."""
    return all(
        bool((values.isfinite() | (bits == mark)).all()) for values, bits, mark in _parts(tensor)
    )


def _parts(tensor: Tensor) -> list[tuple[Tensor, Tensor, int]]:
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if values.itemsize not in _BITS:
        return []
    kind = _BITS[values.itemsize]
    mark = int(torch.tensor(math.nan, dtype=values.dtype, device="cpu").view(kind)) | _PAYLOAD
    return [(piece, piece.view(kind), mark) for piece in pieces(values)]
