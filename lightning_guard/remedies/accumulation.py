"""Make an update over several batches and ranks equal that of one large batch.

Each batch's loss is weighted by its count, and the gradient is divided once by the count of all.
"""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_guard.compat.tensors import local_part, scale_all
from lightning_guard.engine.batches.layout import arrays_in, layouts
from lightning_guard.engine.batches.splits import Loader
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.readback import QueuedCopy

# The nodes that combine a loss's terms. A count enters among them.
_ARITHMETIC = (
    *("Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat", "Pow", "Sqrt"),
    *("ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Select", "Where"),
)


class CountReader:
    """Reads what each step's loss is the mean over: its `count`, or else the batch's size."""

    def __init__(self) -> None:
        # Learnt from the first batch: the loader's size says nothing about a short last one.
        self._samples: tuple[int, int] | None = None

    def __call__(self, output: Any, batch: Any, loader: Loader) -> Tensor | float:
        count = output.get("count") if isinstance(output, Mapping) else None
        if count is None:
            return self._size_of(batch, loader)
        if isinstance(count, Tensor) and count.numel() == 1:
            return count.detach().reshape(())
        if isinstance(count, Real):
            return float(count)
        what = (
            f"a tensor of shape {list(count.shape)}" if isinstance(count, Tensor) else repr(count)
        )
        raise ValueError(f'The step\'s "count" must be one number; got {what}.')

    def _size_of(self, batch: Any, loader: Loader) -> int:
        arrays = list(arrays_in(batch))
        if self._samples is not None and self._samples[0] < len(arrays):
            return arrays[self._samples[0]].shape[self._samples[1]]
        if not (found := layouts(batch, loader.size)):
            raise ValueError(
                f"ExactAccumulation cannot tell the size of this {type(batch).__name__}: return "
                '{"loss": loss, "count": n} from the step.'
            )
        axes = enumerate(map(found[0].axis_of, arrays))
        self._samples = next(((n, axis) for n, axis in axes if axis is not None), None)
        return found[0].size


class Window:
    """The counts of the batches in one update. They stay on the device."""

    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self._total = torch.zeros((), device=device)
        # Weights are counts over a typical one, so that gradients keep their size in float16.
        self._typical: Tensor | None = None
        self._lowest: Tensor | None = None
        self._unread: QueuedCopy | None = None
        self._agreeing: Any = None

    def open(self) -> None:
        self._total = torch.zeros_like(self._total)

    def add(self, loss: Tensor, count: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the loss, which is 0 for a count of 0, and its weight in the backward pass."""
        if isinstance(count, Tensor) and not count.is_cpu:
            number, may_be_empty = count.to(self._device, torch.float32), True
            self._lowest = number if self._lowest is None else self._lowest.minimum(number)
            number = number.clamp_min(0)
        else:
            number = torch.full((), _checked(float(count)), device=self._device)
            may_be_empty = not count
        if may_be_empty:
            loss = _zero_unless(number > 0, loss)
        if self._typical is None:
            self._typical = self._ranks.maximum(number.clamp_min(1))
        elif self._agreeing is not None:
            self._agreeing, _ = None, self._agreeing.wait()
        self._total = self._total + number
        return loss, number / self._typical

    def add_nothing(self) -> None:
        """Take this rank's part in a batch that only the other ranks have."""
        if self._typical is None and self._ranks.world_size > 1:
            self._typical = torch.ones((), device=self._device)
            # Without waiting, since the others may want something else of this rank first.
            self._agreeing = dist.all_reduce(self._typical, dist.ReduceOp.MAX, async_op=True)

    def close(self, parameters: Iterable[Tensor], divisor: int) -> None:
        """Finish gradients whose losses the host has divided by `divisor`. A collective."""
        mean = self._ranks.total(self._total.clone()) / self._ranks.world_size
        if self._typical is None:
            return
        self.refuse_bad_counts(wait=False)
        factor = (self._typical * divisor / mean).where(mean > 0, 0)
        self._typical = (mean / divisor).where(mean > 0, self._typical)
        dense = []
        for parameter in parameters:
            if (gradient := parameter.grad) is not None and gradient.layout is torch.strided:
                dense.append(local_part(gradient))
            elif gradient is not None:  # its values may be another gradient's too
                parameter.grad = gradient * factor.to(gradient.device, gradient.dtype)
        with torch.no_grad():
            scale_all(dense, factor)

    def refuse_bad_counts(self, *, wait: bool) -> None:
        """Raise if a count on a device was negative. Without `wait`, that comes an update later."""
        if self._lowest is not None and wait:
            _checked(float(self._lowest))
        elif self._lowest is not None and QueuedCopy.is_free_on(self._device):
            if self._unread is not None and self._unread.has_arrived:
                _checked(self._unread.read()[0])
                self._unread = None
            self._unread = self._unread or QueuedCopy(self._lowest.view(1))


def _checked(count: float) -> float:
    if not 0 <= count < float("inf"):
        raise ValueError(f'The step\'s "count" must be finite and not negative; got {count:g}.')
    return count


def _zero_unless(has_count: Tensor, loss: Tensor) -> Tensor:
    """Make an empty batch's loss 0, and its gradients too: those of an empty mean are NaN."""

    def clear(gradients: Any, incoming: Any) -> Any:
        return tuple(g if g is None else g.where(has_count.to(g.device), 0) for g in gradients)

    nodes, seen = list(filter(None, [loss.grad_fn])), set()
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            name = node.name()
            if name.startswith(("Div", "Mul", "Compiled")):
                node.register_hook(clear)
            if name.startswith(_ARITHMETIC) and not name.startswith("Addmm"):
                nodes += (each for each, _ in node.next_functions if each)
    return loss.where(has_count.to(loss.device), 0)
