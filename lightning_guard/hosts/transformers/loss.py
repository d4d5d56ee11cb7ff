"""The loss of one of the Trainer's batches, on the scale of the loss that it logs.

When it accumulates, the Trainer counts the labels of all the batches and ranks of an update, and
the model divides its summed loss by that count. A batch's loss is then a share whose size depends
on the other batches. The checks get that share scaled up to a mean, and the Trainer gets it as
it is.
"""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.patching import Method, replaced
from lightning_guard.engine.refusals import current


class BatchLoss:
    """Calls `compute_loss` for one batch, or in a rerun for a part of it.

    Attributes:
        factor: Turns the result of `compute_loss` into a mean. `None` if it is one already.
    """

    def __init__(self, trainer: Any, batch: Any, count: Any) -> None:
        self._trainer, self._count = trainer, count
        self._own_count: Any = None if count is None else own_count(trainer, batch)
        self._result: Tensor | None = None
        self.factor: Tensor | None = None

    def scale_to_mean(self) -> None:
        args = self._trainer.args
        # The loss has been multiplied by this, to undo the average over the devices.
        devices = max(args.world_size, args.n_gpu) if args.average_tokens_across_devices else 1
        self.factor = (self._count / (self._own_count * devices)).float().mean()

    def __call__(self, compute_loss: Method, model: Any, batch: Any) -> Tensor:
        count = self._count
        if current.is_running and count is not None:
            count = count * (own_count(self._trainer, batch) / self._own_count)
        # `compute_loss` may take the labels out of the batch.
        with metrics_of_this_rank(self._trainer):
            result = compute_loss(model, copy.copy(batch), num_items_in_batch=count)
        result = result.mean() if self._trainer.args.n_gpu > 1 else result
        if not current.is_running:
            self._result = result
        return result if self.factor is None else result * self.factor

    def for_trainer(self, mean: Tensor) -> Tensor:
        """Return the result of `compute_loss`, with a backward pass that leads through `mean`.

        The checks follow the gradient at `mean`. Scaling there and back would round, so the value
        and the gradient are both replaced by the exact ones.
        """
        result, self._result = self._result, None
        assert result is not None
        if self.factor is None or not result.requires_grad:
            return result
        loss = (mean / self.factor).to(result.dtype)
        with torch.no_grad():
            loss.copy_(result)
        gradients: list[Tensor] = []
        loss.register_hook(gradients.append)
        result.register_hook(lambda _: gradients.pop())
        return loss


def metrics_of_this_rank(trainer: Any) -> AbstractContextManager[None]:
    """Let a rerun, whose metrics are dropped, go ahead without the other ranks."""
    if not current.is_running:
        return nullcontext()
    return replaced(trainer.accelerator, "gather_for_metrics", lambda data, *_, **__: data)


def own_count(trainer: Any, batch: Any) -> Any:
    """Count the labels of one batch as the Trainer would, without asking the other ranks."""
    with replaced(trainer.args, "average_tokens_across_devices", False):
        _, count = type(trainer).get_batch_samples(trainer, iter([batch]), 1, trainer.args.device)
    return None if count is None else torch.as_tensor(count).clamp(min=1)


def mean_loss(trainer: Any, batch: Any) -> Tensor:
    """Return a batch's loss as if it made an update alone, for a replay."""
    count = own_count(trainer, batch)
    with replaced(trainer.args, "average_tokens_across_devices", False):
        return trainer.compute_loss(trainer.model, copy.copy(batch), num_items_in_batch=count)
