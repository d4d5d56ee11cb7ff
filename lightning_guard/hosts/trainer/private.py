"""Private Lightning names for the training loop and its logging."""

import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_guard.compat.patching import Method, do_nothing, replaced, wrapped
from lightning_guard.compat.private import missing_names, private
from lightning_guard.findings.errors import warn

RUNS_ALL_LOOPS = "_run_stage"
"""The Trainer's method through which every exception of a loop passes."""
# Without one of these, a feature does less and raises nothing. Any other raises `Unsupported`.
_RELIED_ON = {
    "fit_loop.epoch_loop._batches_that_stepped": "scalars may be logged under another step",
    "fit_loop._skip_backward": "an epoch without updates may be called a short window",
    "fit_loop._combined_loader": "the loaders' iterators are not searched for growth",
    "fit_loop.epoch_loop._results.update_metrics": "values logged in evaluation are not tested",
    "strategy._lightning_optimizers": "`global_step` stands still in a manual step's rerun",
    "lightning_module._current_fx_name": "`self.log` may fail after a skipped batch",
}


def warn_of_missing_names(trainer: Trainer) -> None:
    missing = missing_names()
    for path, loss in _RELIED_ON.items():
        try:
            operator.attrgetter(path)(trainer)
        except AttributeError:
            missing[f"Trainer.{path}"] = loss
    for name, loss in missing.items() if trainer.is_global_zero else ():
        warn(f"lightning_guard misses the private name `{name}` in this version, so {loss}.")


def attached_trainer(module: nn.Module) -> Trainer | None:
    """Return the module's Trainer; the public property raises when there is none."""
    return vars(module).get("_trainer")


def logger_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs. With several optimizers it is not `global_step`."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def log_every(trainer: Trainer) -> int:
    return trainer.log_every_n_steps if trainer.loggers else 0  # type: ignore[attr-defined]


@private
def is_accumulating(trainer: Trainer) -> bool:
    """Say whether this training batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Trainer) -> bool:
    """Say whether this epoch only runs forward, as weight averaging's last does for BatchNorm."""
    return getattr(trainer.fit_loop, "_skip_backward", False)


def averages_weights(trainer: Trainer) -> bool:
    """Say whether DDP runs as local SGD."""
    return getattr(trainer.strategy, "_model_averaging_period", None) is not None


@contextmanager
def after_logging(
    trainer: Trainer, of_step: Callable[[], None], of_epoch: Callable[[], None]
) -> Iterator[None]:
    """Call a function when all hooks of a training batch, or of an epoch, have run."""

    def follow(then: Callable[[], None], update: Callable[[], None]) -> None:
        update()
        then()

    connector = _logger_connector(trainer)
    with (
        wrapped(connector, "update_train_step_metrics", partial(follow, of_step)),
        wrapped(connector, "update_train_epoch_metrics", partial(follow, of_epoch)),
    ):
        yield


@private
def _logger_connector(trainer: Trainer) -> Any:
    return trainer._logger_connector


@private
def logged_results(trainer: Trainer) -> dict[str, Any]:
    """Return the live entries behind `self.log` for the running loop, as torchmetrics metrics."""
    results = trainer._results
    return {} if results is None else results


@private
def callback_metrics(trainer: Trainer) -> dict[str, Any]:
    """Return them as they stand. The public property may compute some, and so call a collective."""
    return trainer._logger_connector._callback_metrics


def keeping_hook_name(module: LightningModule) -> Callable[[], None]:
    """Return a function that restores the name under which `self.log` files values.

    An exception leaves it stale.
    """
    own = vars(module)
    return partial(own.__setitem__, "_current_fx_name", own.get("_current_fx_name"))


@contextmanager
def manual_steps_rewound(trainer: Trainer, steps: int) -> Iterator[None]:
    """Take `global_step` back by some manual optimizer steps, and undo whatever follows."""
    progress = _manual_progress(trainer)
    with ExitStack() as stack:
        for counts, back in ((progress.total, steps), (progress.current, 0)):
            stack.enter_context(replaced(counts, "completed", counts.completed - back))
        # The loop installs these counters only while a real step runs.
        for optimizer in getattr(trainer.strategy, "_lightning_optimizers", ()):
            stack.enter_context(replaced(optimizer, "_on_before_step", do_nothing))
            stack.enter_context(replaced(optimizer, "_on_after_step", progress.increment_completed))
        yield


@private
def _manual_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress


@private
def last_drawn_batch(trainer: Trainer) -> Any:
    """Return the batch that a step took last from its `dataloader_iter`."""
    return getattr(trainer.fit_loop._data_fetcher, "_batch", None)


def logging_tapped(trainer: Trainer, listener: Method) -> AbstractContextManager[None]:
    """Pass each `self.log` name and value to a listener, outside what `torch.compile` traces."""
    results: Any = getattr(trainer, "_results", None)

    def tap(update: Callable[..., None], key: str, value: Any, *args: Any, **kwargs: Any) -> None:
        listener(getattr(getattr(results.get(key), "meta", None), "name", key), value)
        update(key, value, *args, **kwargs)

    can_tap = hasattr(results, "update_metrics")
    return wrapped(results, "update_metrics", tap) if can_tap else nullcontext()


@private
def set_progress(trainer: Trainer, epoch: int, global_step: int) -> None:
    """Make a Trainer that has never run report an epoch and a step."""
    loop = trainer.fit_loop.epoch_loop
    epochs: Any = trainer.fit_loop.epoch_progress
    epochs.current.processed = epoch
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = global_step
    _manual_progress(trainer).total.completed = global_step


def running_iterators(trainer: Trainer) -> list[Any]:
    """Return the iterators that feed the running loop, where Lightning lets us find them."""
    combined = getattr(getattr(trainer, "_active_loop", None), "_combined_loader", None)
    return list(getattr(getattr(combined, "_iterator", None), "iterators", ()))


CHECKPOINT_SAVERS = ("_save_topk_checkpoint", "_save_last_checkpoint", "_save_checkpoint")
"""The methods in which `ModelCheckpoint` writes a new file and deletes the one that it replaces."""
