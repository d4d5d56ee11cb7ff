"""What a check may know of a loop that the user writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from torch import Tensor

from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase, Position
from lightning_guard.hosts.base import BaseHost, Plan
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.loop.spread import Place, parallelism_of


class Stop(BaseException):
    """Leaves the user's loop, up to the end of its `with` block."""


class LoopHost(BaseHost):
    """A loop that runs backward and the optimizers itself, so that nothing is known in advance.

    `LoopEvents` and `Passes` keep the counts.

    Attributes:
        step: The latest training step.
        loss_listener: Becomes a gradient hook on the next step's loss.
        batches_ahead: How many batches the loop has drawn after the step's, if it tells.
        first_step: The `global_step` at which we began to count batches.
    """

    is_manual = edits_gradients = exposes_gradients = has_loggers = True
    is_exact = is_rehearsing = is_trial = saves_checkpoints = False
    batches_ahead: int | None = None
    first_step = 0
    accumulation, log_every = 1, 50
    first_phase: Phase = "train"

    def __init__(self, parts: Parts, log_dir: str, plan: Plan, place: Place) -> None:
        parts.look_around()
        self.parts, self.plan, self.planned_epochs = parts, plan, plan.epochs
        self.module, self.device, self.scaler = parts.module, parts.device, parts.scaler
        self.optimizers, self.schedulers = parts.optimizers, parts.schedulers
        self.parallelism = parallelism_of(parts, place)
        run_id, self.rank, self.world_size, self.local_rank, self.ranks_per_machine = place
        self.phase, self.is_resumed = "train", any(map(_has_stepped, self.optimizers))
        self.epoch = self.global_step = self.logger_step = 0
        self.batch_idx = self.total_batch_idx = -1
        self.is_accumulating = self.is_last_batch = self.is_stopping = False
        self.step: Step | None = None
        self.loss_listener: Callable[[Tensor], None] | None = None
        self.weigh_next_loss = partial(setattr, self, "loss_listener")
        self.evaluates_together = self.world_size == 1
        self.loaders_in_use: dict[Phase, Any] = {}
        self.loggers = list(parts.fabric.loggers) if parts.fabric and self.rank == 0 else []
        super().__init__(run_id)
        self.outputs.log_dir = log_dir
        self._own_logger: TensorBoardLogger | None = None
        has_board = any(isinstance(each, self._tensorboard_loggers) for each in self.loggers)
        if self.rank == 0 and not has_board:
            with self.outputs.tolerating(f"could not write TensorBoard's events to {log_dir}"):
                logger = TensorBoardLogger(log_dir, name="", version="")
                if logger.experiment:  # if this raises, so would every later use
                    self._own_logger = logger
                    self.loggers.append(logger)

    def close(self) -> None:
        if self._own_logger is not None:
            with self.outputs.tolerating("could not write to TensorBoard"):
                self._own_logger.finalize("success")

    def training_position(self) -> Position:
        return {
            "phase": "train",
            "epoch": self.epoch if "train" in self.loaders_in_use else None,
            "batch_idx": self.batch_idx,
            "total_batch_idx": self.total_batch_idx,
            "global_step": self.global_step,
            "rank": self.rank,
        }

    def training_step(self, batch_idx: int) -> Step:
        assert self.step is not None
        return self.step

    def loaders(self, phase: Phase) -> Any:
        return self.loaders_in_use.get(phase)

    def epoch_length(self, phase: Phase) -> int | None:
        try:
            return len(self.loaders(phase)) or None
        except (TypeError, NotImplementedError):
            return None

    def expects_an_end(self, phase: Phase) -> bool:
        return phase != "train" or (self.plan.epochs or 0) > 1

    def users_objects(self) -> Iterator[tuple[str, Any]]:
        yield "module", self.module

    def own_objects(self) -> Iterator[tuple[str, Any]]:
        yield "optimizers", self.optimizers
        yield "fabric", self.parts.fabric

    @contextmanager
    def stopping(self) -> Iterator[None]:
        # The other ranks need not be evaluating, and would wait for one that has left.
        self.is_stopping |= self.phase == "train" or self.world_size == 1
        yield

    def end_evaluation(self) -> None:
        raise Stop(self)

    def save_checkpoint(self, path: str, ranks: Ranks) -> None:
        if self.parallelism.is_sharded or self.parallelism.opaque_engine:
            raise NotImplementedError("no rank holds the whole model")
        if self.rank == 0:
            state = {
                "model": self.module.state_dict(),
                "optimizers": [each.state_dict() for each in self.optimizers],
                "scaler": self.scaler and self.scaler.state_dict(),
                "global_step": self.global_step,
            }
            fs, name = url_to_fs(path)
            fs.makedirs(os.path.dirname(name), exist_ok=True)
            with fs.open(name, "wb") as file:
                torch.save(state, file)

    def _batches_per_step(self) -> float | None:
        steps = self.global_step - self.first_step
        return (self.total_batch_idx + 1) / steps if steps else None


def _has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    """Adagrad has a state from the start, with a count of 0."""
    return any(bool(state.get("step", state)) for state in list(optimizer.state.values())[:1])
