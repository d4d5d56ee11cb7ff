"""The loss of one of the Trainer's batches, on the scale of the loss that it logs.

When it accumulates, the Trainer counts the labels of all the batches and ranks of an update, and
the model divides its summed loss by that count. A batch's loss is then a share whose size depends
on the other batches. The checks get that share scaled up to a mean, and the Trainer gets it as
it is.
"""

import copy
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from lightning_guard.compat.patching import Method, do_nothing, replaced
from lightning_guard.engine.refusals import current

COUNT = "num_items_in_batch"


class BatchLoss:
    """Calls `compute_loss` for one batch, or in a rerun for a part of it.

    Args:
        options: The keyword arguments of the real call.
    """

    def __init__(self, trainer: Any, batch: Any, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._count: Any = options.get(COUNT)
        self._own_count: Any = None if self._count is None else own_count(trainer, batch)
        self._factor: Tensor | None = None
        self._result: Any = None

    def scale_to_mean(self) -> None:
        """Call this if the loss is divided by the count."""
        own = self._own_count * devices_counted(self._trainer)
        self._factor = (self._count / own).float().mean()

    def __call__(self, compute_loss: Method, model: Any, batch: Any) -> Tensor:
        options = self._options
        if current.is_running and self._count is not None:
            share = own_count(self._trainer, batch) / self._own_count
            options = options | {COUNT: self._count * share}
        with unlogged(self._trainer):
            # `compute_loss` may take the labels out of the batch.
            result = compute_loss(model, copy.copy(batch), **options)
        loss, *outputs = result if options.get("return_outputs") else [result]
        if self._trainer.args.n_gpu > 1:
            loss = loss.mean()
        elif self._factor is not None:
            loss = loss.clone()  # so that our hook leaves any other use of the model's loss alone
        if not current.is_running:
            self._result = loss, *outputs
        return loss if self._factor is None else loss * self._factor

    def for_trainer(self, mean: Tensor) -> Any:
        """Return the result of `compute_loss`, with a backward pass that leads through `mean`.

        The checks follow the gradient at `mean`. Scaling there and back would round, so the value
        and the gradient are both replaced by the exact ones.
        """
        (exact, *outputs), self._result = self._result, None
        loss = exact
        if self._factor is not None and exact.requires_grad:
            loss = (mean / self._factor).to(exact.dtype)
            with torch.no_grad():
                loss.copy_(exact)
            gradients: list[Tensor] = []
            loss.register_hook(gradients.append)
            exact.register_hook(lambda _: gradients.pop())
        return (loss, *outputs) if outputs else loss


def unlogged(trainer: Any) -> AbstractContextManager[Any]:
    """In a rerun, log nothing, and gather no metrics from the other ranks."""
    stack = ExitStack()
    if current.is_running:
        stack.enter_context(replaced(trainer, "log", do_nothing))
        stack.enter_context(
            replaced(trainer.accelerator, "gather_for_metrics", lambda data, *_, **__: data)
        )
    return stack


def alone(trainer: Any) -> AbstractContextManager[None]:
    """Make the Trainer count the labels of this rank only."""
    return replaced(trainer.args, "average_tokens_across_devices", False)


def devices_counted(trainer: Any) -> int:
    """The Trainer multiplies the loss by this, to undo the average over the devices."""
    args = trainer.args
    return max(args.world_size, args.n_gpu) if args.average_tokens_across_devices else 1


def own_count(trainer: Any, batch: Any) -> Any:
    """Count the labels of one batch as the Trainer would, without asking the other ranks."""
    with alone(trainer):
        _, count = type(trainer).get_batch_samples(trainer, iter([batch]), 1, trainer.args.device)
    return None if count is None else torch.as_tensor(count).clamp(min=1)


def mean_loss(trainer: Any, batch: Any) -> Tensor:
    """Return a batch's loss as if it made an update alone, for a replay."""
    count = own_count(trainer, batch)
    with alone(trainer):
        return trainer.compute_loss(trainer.model, copy.copy(batch), num_items_in_batch=count)
