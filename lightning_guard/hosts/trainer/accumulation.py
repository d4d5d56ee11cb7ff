"""Exact gradient accumulation as a Lightning callback."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.engine.batches.splits import Loader
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.step import loss_of
from lightning_guard.hosts.trainer.base_callback import BaseCallback
from lightning_guard.hosts.trainer.private import is_accumulating, skips_backward
from lightning_guard.hosts.trainer.step import TrainerStep
from lightning_guard.hosts.trainer.strategies import parallelism_of
from lightning_guard.remedies.accumulation import CountReader, Window

EXACT: "WeakSet[Trainer]" = WeakSet()
"""The Trainers whose accumulation is exact at present."""


class ExactAccumulation(BaseCallback):
    """Makes each update equal that of one large batch over all accumulated batches and ranks.

    The step returns `{"loss": mean, "count": n}`, where `n` is what the loss is the mean over, such
    as the tokens that are not padding. Without a count, the batch's size is used.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def _enter(self, scope: ExitStack, trainer: Trainer, stage: str) -> None:
        if stage == "fit":
            scope.enter_context(exact_accumulation(trainer))


@contextmanager
def exact_accumulation(trainer: Trainer) -> Iterator[None]:
    """Enter this from `setup`, so that the checks see the loss of an empty batch as 0."""
    if trainer in EXACT:
        raise ValueError("The Trainer has ExactAccumulation twice, perhaps once through Guard.")
    if not trainer.lightning_module.automatic_optimization:
        raise ValueError(
            "ExactAccumulation needs automatic optimization. In a manual step, call backward on "
            "the summed loss, and divide the gradients by the window's count before the update; "
            'tell the gradient check so with `ignore=["sum_reduction"]`.'
        )
    if TrainerStep(trainer.lightning_module).draws_batches:
        raise ValueError("ExactAccumulation cannot follow a step that takes `dataloader_iter`.")
    if engine := parallelism_of(trainer).opaque_engine:
        raise ValueError(f"ExactAccumulation cannot reach the gradients under {engine}.")
    weighing, strategy = _WeightedBatches(trainer), trainer.strategy
    EXACT.add(trainer)
    try:
        with (
            wrapped(strategy, "training_step", weighing.step),
            wrapped(strategy, "backward", weighing.backward),
            wrapped(strategy, "batch_to_device", weighing.move_batch),
        ):
            yield
    finally:
        EXACT.discard(trainer)
    weighing.window.refuse_bad_counts(wait=True)


class _WeightedBatches:
    """The wrappers of a strategy's methods that weight each loss by its count."""

    def __init__(self, trainer: Trainer) -> None:
        ranks = Ranks(trainer.global_rank, trainer.world_size)
        self.window, self._trainer = Window(trainer.strategy.root_device, ranks), trainer
        self._count_of, self._last_batch = CountReader(), -1
        self._window_start = -1
        self._weight: Tensor | float = 1.0

    def step(self, call: Method, *args: Any) -> Any:
        trainer, output = self._trainer, call(*args)
        if skips_backward(trainer):
            return output
        loop, length = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        place = loop.batch_idx % length
        if not place or loop.total_batch_idx - place != self._window_start:
            self._window_start = loop.total_batch_idx - place
            self.window.open()
            # Lightning clears the gradients in a window's first batch, unless that was `None`.
            for optimizer in trainer.optimizers if place else ():
                optimizer.zero_grad()
        elif loop.total_batch_idx == self._last_batch:
            raise ValueError(
                "ExactAccumulation cannot accumulate for an optimizer that runs the step again, "
                "as LBFGS does."
            )
        self._last_batch = loop.total_batch_idx
        if (loss := loss_of(output)) is None:
            self._close_if_due()
            return output
        count = self._count_of(output, args[0], Loader.of(trainer.train_dataloader))
        loss, self._weight = self.window.add(loss, count)
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def backward(self, backward: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = backward(loss * self._weight, *args, **kwargs)
        self._close_if_due()
        return result

    def move_batch(self, move: Method, *args: Any, **kwargs: Any) -> Any:
        if (batch := move(*args, **kwargs)) is None and self._trainer.training:
            self.window.add_nothing()
        return batch

    def _close_if_due(self) -> None:
        trainer = self._trainer
        if not is_accumulating(trainer):
            groups = (group for each in trainer.optimizers for group in each.param_groups)
            parameters = dict.fromkeys(p for group in groups for p in group["params"])
            self.window.close(parameters, trainer.accumulate_grad_batches)
