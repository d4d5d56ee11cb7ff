"""How far rounding alone can move a gradient."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard.checks.gradient.compare.projection import Sketch, lengths
from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    is_collective,
    op_name,
    tensors_in,
)

_FLOAT32 = 2.0**-23
_TF32 = 2.0**-10
_BFLOAT16 = 2.0**-7
_SUMMING_OPS = ("mm", "conv", "rnn", "lstm", "scaled_dot_product", "linear", "index_add", "scatter")


@dataclass(frozen=True)
class Rounding:
    """The tolerances that follow from the coarsest arithmetic in a step."""

    epsilon: float = _FLOAT32

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype], device: torch.device) -> "Rounding":
        used = (torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        return cls(min(max([_float32_epsilon(device), *used]), _BFLOAT16))

    @property
    def gradients(self) -> float:
        """The relative error of a gradient that needs no explanation."""
        return max(2e-4, 4 * self.epsilon)

    @property
    def values(self) -> float:
        """The same for a loss or an activation, which does not jump where a ReLU switches."""
        return max(2e-5, 4 * self.epsilon)

    @property
    def jitter(self) -> float:
        """A perturbation that covers another order of summation."""
        return max(32 * _FLOAT32, self.epsilon / 4)

    def scales(self, sizes: Sketch) -> Sketch:
        """Add a floor to each parameter's size: a gradient that should be zero is all rounding."""
        share = max(0.01, 2 * math.sqrt(self.epsilon))
        return sizes + max(share * float(np.linalg.norm(sizes)), 1e-30)

    def errors(self, residual: Sketch, sizes: Sketch) -> Sketch:
        """Return each parameter's relative error."""
        return lengths(residual) / self.scales(sizes)

    def differences(self, first: Sketch, second: Sketch) -> Sketch:
        """Return each parameter's relative difference, which is infinite unless both are finite."""
        finite = np.asarray((np.isfinite(first) & np.isfinite(second)).all(axis=1))
        first, second = (np.where(finite[:, None], sketch, 0.0) for sketch in (first, second))
        sizes = np.maximum(lengths(first), lengths(second))
        return np.where(finite, self.errors(first - second, sizes), np.inf)

    def difference(self, first: Sketch, second: Sketch) -> float:
        return float(self.differences(first, second).max())


def _float32_epsilon(device: torch.device) -> float:
    """Allow for kernels that round float32 operands further."""
    if device.type == "cuda":
        return _TF32  # cuDNN uses TF32 unless told otherwise
    try:
        return _FLOAT32 if torch.get_float32_matmul_precision() == "highest" else _TF32
    except RuntimeError:  # precision was set for single back ends, so for some it is reduced
        return _TF32


class Jitter(TorchDispatchMode):
    """Disturbs every long sum by about its rounding error, to see what that does to a gradient.

    A ReLU whose input rounds to the other side of zero changes a gradient by far more than the
    rounding. Of two runs with opposite amounts, one flips every unit that is so close.
    """

    def __init__(self, amount: float) -> None:
        super().__init__()
        self._amount = amount
        self._signs = torch.from_numpy(np.random.default_rng(0).choice([-1, 1], 4099))

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # A collective, such as `scatter`, sums nothing here and may still be writing its result.
        if not is_collective(op) and any(part in op_name(op) for part in _SUMMING_OPS):
            for output in tensors_in(result)[:1]:
                if output.is_floating_point() and output.layout == torch.strided and output.numel():
                    self._disturb(output)
        return result

    def _disturb(self, output: Tensor) -> None:
        signs = self._signs.to(output.device, output.dtype)
        signs = signs.repeat(output.numel() // len(signs) + 1)[: output.numel()].view(output.shape)
        # Exact zeros, as from padding, are the same in any order of summation.
        output.addcmul_(signs.mul_(output != 0), output.abs().mean(), value=self._amount)
