"""Private Lightning names for the training loop and its logging."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_guard.runtime.private import private


def attached_trainer(module: nn.Module) -> Trainer | None:
    """Return the module's Trainer; the public property raises when there is none."""
    return vars(module).get("_trainer")


def logger_step(trainer: Trainer) -> int:
    """Return the step at which Lightning logs. With several optimizers it is not `global_step`."""
    return getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def is_logging_step(trainer: Trainer) -> bool:
    """Say whether Lightning sends this training batch's metrics to the loggers."""
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(trainer.loggers and every) and (logger_step(trainer) + 1) % every == 0


@private
def is_accumulating(trainer: Trainer) -> bool:
    """Say whether this training batch ends without an optimizer step."""
    return trainer.fit_loop._should_accumulate()


@private
def logged_results(trainer: Trainer) -> dict[str, Any]:
    """Return the live entries behind `self.log` for the running loop, as torchmetrics metrics."""
    results = trainer._results
    return {} if results is None else results


@contextmanager
def keeping_hook_name(module: LightningModule) -> Iterator[None]:
    """Restore the name under which `self.log` files values, which an exception leaves stale."""
    name = getattr(module, "_current_fx_name", None)
    try:
        yield
    finally:
        vars(module)["_current_fx_name"] = name


@contextmanager
def manual_steps_rewound(trainer: Trainer, steps: int) -> Iterator[None]:
    """Take `global_step` back by some manual optimizer steps, and undo whatever follows."""
    progress = _manual_progress(trainer)
    state = progress.state_dict()
    progress.total.completed -= steps
    try:
        yield
    finally:
        progress.load_state_dict(state)


@private
def _manual_progress(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
