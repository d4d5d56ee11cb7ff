"""What a check may know of a loop that the user writes."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs
from lightning.fabric.loggers.tensorboard import TensorBoardLogger
from torch import Tensor

from lightning_guard.compat.private import event_writer
from lightning_guard.engine.host import Host
from lightning_guard.engine.options import at_least
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.run import Run
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase, Position
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Outputs
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.loop.private import fabric_classes
from lightning_guard.hosts.loop.spread import Place, has_uneven_inputs, parallelism_of
from lightning_guard.hosts.scalar_queue import ScalarQueue
from lightning_guard.hosts.trackers import Trackers

DEEPSPEED = (
    "Nothing was checked: DeepSpeed runs the backward pass and the update inside its own engine.",
    "Train for a few hundred steps without DeepSpeed to have the run checked.",
)
_UNEVEN_INPUTS = (
    "The loop was not watched: under DDP's `join`, a rank that has run out of batches would not "
    "answer the others.",
    "Give all ranks the same number of batches.",
)


class Plan(NamedTuple):
    """How long the user says that the loop will run."""

    steps: int | None
    epochs: int | None

    @classmethod
    def checked(cls, steps: int | None, epochs: int | None) -> "Plan":
        lengths = {"planned_steps": steps, "planned_epochs": epochs}.items()
        return cls(*(n if n is None else at_least(name, n, 1, whole=True) for name, n in lengths))


class Stop(BaseException):
    """Leaves the user's loop, up to the end of its `with` block."""


class LoopHost(Host):
    """The loop itself runs backward and the optimizers, so nothing is known before it happens.

    `LoopEvents` and `Passes` keep the counts.

    Attributes:
        step: The latest training step.
        loss_listener: Wants the weight of the next step's loss.
        batches_ahead: How many batches the loop has drawn after the step's, if it tells.
    """

    is_manual = edits_gradients = exposes_gradients = has_loggers = True
    is_exact = is_rehearsing = is_trial = saves_checkpoints = False
    batches_ahead: int | None = None
    accumulation, log_every = 1, 50
    first_phase: Phase = "train"

    def __init__(self, parts: Parts, log_dir: str, plan: Plan, place: Place) -> None:
        self.parts, self._plan = parts, plan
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
        self._lines = count()
        self._loggers, self._own_logger = [], None
        if self.rank == 0:
            self._loggers = list(parts.fabric.loggers) if parts.fabric else []
            if not self._tensorboard_loggers():
                self._own_logger = TensorBoardLogger(log_dir, name="", version="")
                self._loggers.append(self._own_logger)
        self.outputs = Outputs(run_id, self._boards, lambda: self.logger_step)
        self.outputs.log_dir = log_dir
        self.run = Run(self)
        self.scalars = ScalarQueue(lambda: self._loggers, lambda: self.logger_step, self.outputs)
        self._trackers = Trackers(self.outputs)
        with self.outputs.tolerating(f"could not write TensorBoard's events to {log_dir}"):
            self._open_own_logger()

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """Why no check can follow this loop, and what to do about it."""
        if self.parts.strategy is None and self.parts.has_module("DeepSpeedEngine"):
            return DEEPSPEED
        return _UNEVEN_INPUTS if any(map(has_uneven_inputs, self.parts.replicas)) else None

    def close(self) -> None:
        if self._own_logger and self._own_logger in self._loggers:
            with self.outputs.tolerating("could not write to TensorBoard"):
                self._own_logger.finalize("success")

    @property
    def planned_epochs(self) -> float | None:  # type: ignore[override]
        return self._plan.epochs

    @property
    def progress(self) -> float | None:  # type: ignore[override]
        steps, epochs = self._plan
        shares = [self.global_step / steps] if steps else []
        if epochs and "train" in self.loaders_in_use:
            length = self.epoch_length("train") or math.inf
            shares.append((self.epoch + self.batch_idx / length) / epochs)
        return max(shares, default=None)

    def position(self, batch_idx: int | None = None) -> Position:
        position = super().position(batch_idx)
        if "train" not in self.loaders_in_use:
            position["epoch"] = None
        return position

    def training_position(self) -> Position:
        return {
            "phase": "train",
            "epoch": self.epoch if "train" in self.loaders_in_use else None,
            "batch_idx": self.batch_idx,
            "total_batch_idx": self.total_batch_idx,
            "global_step": self.global_step,
            "rank": self.rank,
        }

    def show(self, finding: Finding) -> None:
        self._trackers.show(finding, self._loggers)

    def new_ranks(self, check: str) -> Ranks:
        name = f"{self.outputs.run_id}/{check}/{next(self._lines)}"
        return Ranks(self.rank, self.world_size, name)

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
        return phase != "train" or (self._plan.epochs or 0) > 1

    def seconds_left(self, per_step: float, epoch_length: int | None) -> float | None:
        if not (progress := self.progress):
            return None
        return max(1 / progress - 1, 0) * (self.total_batch_idx + 1) * per_step

    def users_objects(self) -> Iterator[tuple[str, Any]]:
        yield "module", self.module

    def own_objects(self) -> Iterator[tuple[str, Any]]:
        yield "optimizers", self.optimizers
        yield "fabric", self.parts.fabric

    def log(self, scalars: Mapping[str, float], *, urgent: bool = False) -> None:
        self.scalars.add(scalars, urgent=urgent)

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

    def _open_own_logger(self) -> None:
        """Leave it out if its folder cannot be written, or each use would try again."""
        if (logger := self._own_logger) is not None:
            self._loggers.remove(logger)
            if logger.experiment:
                self._loggers.append(logger)

    def _tensorboard_loggers(self) -> list[Any]:
        kinds = fabric_classes("loggers.tensorboard", "TensorBoardLogger")
        return [each for each in self._loggers if isinstance(each, kinds)]

    def _boards(self) -> list[Any]:
        return [event_writer(each.experiment) for each in self._tensorboard_loggers()]


def _has_stepped(optimizer: torch.optim.Optimizer) -> bool:
    """Adagrad has a state from the start, with a count of 0."""
    return any(bool(state.get("step", state)) for state in list(optimizer.state.values())[:1])
