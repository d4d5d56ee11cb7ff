"""Private names on the way from a DataLoader to a Trainer's loop."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_guard.compat.patching import wrapped
from lightning_guard.compat.private import private


@private
def around_new_iterators(
    loader: DataLoader[Any], wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Wrap the call that makes a loader's iterator, and with it the workers."""
    return wrapped(loader, DataLoader._get_iterator.__name__, wrapper)


@private
def around_validation(
    trainer: Trainer, wrapper: Callable[..., Any]
) -> AbstractContextManager[None]:
    """Wrap each validation run of `fit`. Its loaders start before any hook announces it."""
    return wrapped(trainer.fit_loop.epoch_loop.val_loop, "run", wrapper)


@private
def around_loops(trainer: Trainer, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wrap all loops of one call. A spawned rank's exception passes here, and no hook."""
    return wrapped(trainer, "_run_stage", wrapper)


def running_iterators(trainer: Trainer) -> list[Any]:
    """Return the iterators that feed the running loop, where Lightning lets us find them."""
    combined = getattr(getattr(trainer, "_active_loop", None), "_combined_loader", None)
    return list(getattr(getattr(combined, "_iterator", None), "iterators", ()))
