"""How long the test of a Trainer's update may go unread, without anyone being able to tell."""

import inspect
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from lightning_guard.compat.devices import CPU
from lightning_guard.compat.grad_scaler import unscales_in_step
from lightning_guard.engine.batches.dataset_rows import loaders_by_place
from lightning_guard.engine.gate import can_be_gated
from lightning_guard.engine.ops.code_owner import is_overridden
from lightning_guard.engine.readback import QueuedCopy
from lightning_guard.engine.state.saved import attributes_of
from lightning_guard.hosts.trainer.namespaces import lightning_classes
from lightning_guard.hosts.trainer.private import (
    DECIDES_TO_VALIDATE,
    is_logging_step,
    progress_tables,
)
from lightning_guard.hosts.trainer.step import TrainerStep
from lightning_guard.hosts.trainer.strategies import parallelism_of
from lightning_guard.remedies.clipping.group_rules import LIMIT, algorithm_named

_PLUGINS_HOOKS = ("optimizer_step", "clip_gradients", "clip_grad_by_norm")
_TRANSFER_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_MODULES_LATER_HOOKS = ("optimizer_step", "lr_scheduler_step", "on_train_batch_end")
# Lightning's other callbacks may use the weights. A checkpoint asks for them when it saves.
_LEAVE_WEIGHTS_ALONE = (
    "ProgressBar",
    "ModelCheckpoint",
    "LearningRateMonitor",
    "DeviceStatsMonitor",
)


def is_worth_gating(trainer: Trainer) -> bool:
    device = trainer.strategy.root_device
    return device != CPU and QueuedCopy.is_free_on(device)


class Gating:
    """An update that the device has left out may have to be made after all, as after a spike.

    So its test is read before any of the user's code runs: when the next batch is on its way to
    the device if possible, and otherwise as soon as the update is queued.

    Attributes:
        counters: What the loop advances meanwhile.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._can_gate = self._can_wait = False
        self.counters: list[dict[str, Any]] = []

    @classmethod
    def of(cls, trainer: Trainer) -> "Gating | None":
        spread = parallelism_of(trainer)
        # A rank that has other parameters than the rest might decide otherwise.
        are_alike = spread.is_replicated and not (spread.may_drift or spread.unaveraged)
        is_plain = trainer.world_size == 1 and not (spread.is_sharded or spread.opaque_engine)
        is_possible = trainer.lightning_module.automatic_optimization and (are_alike or is_plain)
        is_fused = any(map(unscales_in_step, trainer.optimizers))
        return cls(trainer) if is_possible and is_fused and is_worth_gating(trainer) else None

    def begin_epoch(self) -> None:
        """Callbacks, schedulers and loaders may have been replaced."""
        self._can_gate = not self._has_code_before_update()
        self._can_wait = not self._has_code_after_update()
        self.counters = progress_tables(self._trainer) if self._can_wait else []
        self.counters += map(vars, self._schedulers)

    def may_gate(self, optimizer: Optimizer) -> bool:
        trainer = self._trainer
        # Clipping by value would hide an Inf before we can tell it from a norm's overflow.
        may_clip_values = any(LIMIT in group for group in optimizer.param_groups) or (
            trainer.gradient_clip_val
            and algorithm_named(trainer.gradient_clip_algorithm) == "value"
        )
        device = trainer.strategy.root_device
        return self._can_gate and not may_clip_values and can_be_gated(optimizer, device)

    def may_wait(self, optimizer: Optimizer) -> bool:
        """Say whether the test of the update that was just queued can wait for the next batch."""
        trainer = self._trainer
        # A scheduler fills such a rate in place, and a logger would get a skipped batch's loss.
        has_tensor_rate = any(isinstance(group["lr"], Tensor) for group in optimizer.param_groups)
        is_read_anyway = is_logging_step(trainer) or trainer.is_last_batch
        return self._can_wait and not (has_tensor_rate or is_read_anyway)

    def _has_code_before_update(self) -> bool:
        """Such code would get the gradients of a batch that is to be dropped."""
        trainer = self._trainer
        return (
            any(is_overridden(trainer.precision_plugin, name) for name in _PLUGINS_HOOKS)
            or is_overridden(self._module, "configure_gradient_clipping")
            or any(is_overridden(each, "on_before_optimizer_step") for each in self._callbacks)
        )

    def _has_code_after_update(self) -> bool:
        trainer, module = self._trainer, self._module
        movers = filter(None, (module, getattr(trainer, "datamodule", None)))
        modules = set(map(id, module.modules()))
        loaders = [loader for _, loader in loaders_by_place(trainer.train_dataloader)]
        return (
            not hasattr(trainer.fit_loop.epoch_loop, DECIDES_TO_VALIDATE)
            or TrainerStep(module).draws_batches
            or any(is_overridden(each, "step") for each in self._schedulers)
            or is_overridden(trainer.strategy, "optimizer_step")
            or any(is_overridden(module, name) for name in _MODULES_LATER_HOOKS)
            or any(is_overridden(owner, name) for owner in movers for name in _TRANSFER_HOOKS)
            or any(map(_may_use_weights, self._callbacks))
            or any(
                c.reduce_on_plateau and c.interval == "step" for c in trainer.lr_scheduler_configs
            )
            or any(hasattr(loader, "state_dict") for loader in loaders)  # it would be a batch ahead
            or any(_may_run_model(loader, modules) for loader in loaders)
        )

    @property
    def _schedulers(self) -> list[Any]:
        outer = (config.scheduler for config in self._trainer.lr_scheduler_configs)
        return [each for scheduler in outer for each in _with_inner_schedulers(scheduler)]

    @property
    def _callbacks(self) -> list[Any]:
        return vars(self._trainer)["callbacks"]


def _may_use_weights(callback: Any) -> bool:
    if is_overridden(callback, "on_train_batch_end"):
        return True
    # Our own hooks stand for the base class's, which does nothing.
    hook = inspect.unwrap(callback.on_train_batch_end)
    idle = [vars(kind)["on_train_batch_end"] for kind in lightning_classes("Callback")]
    known = (lightning_classes(f"callbacks.{name}") for name in _LEAVE_WEIGHTS_ALONE)
    return getattr(hook, "__func__", hook) not in idle and not isinstance(callback, tuple(known))


def _may_run_model(loader: Any, modules: set[int]) -> bool:
    """A stream in this process may be an agent that plays. A dataset may label with the model."""
    if not isinstance(loader, DataLoader):
        return not isinstance(loader, (Tensor, list, tuple))
    if isinstance(loader.dataset, IterableDataset) and not loader.num_workers:
        return True
    parts: list[Any] = [loader]
    seen = set()
    while parts:
        seen.add(id(part := parts.pop()))
        for value in attributes_of(part).values():
            if id(value.__self__ if inspect.ismethod(value) else value) in modules:
                return True
            held = value if type(value) in (list, tuple) else (value,)
            inner = takewhile(lambda each: isinstance(each, (Dataset, Sampler)), held)
            parts += (each for each in inner if id(each) not in seen)
    return False


def _with_inner_schedulers(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for each in value if type(value) in (list, tuple) else (value,):
            if hasattr(each, "optimizer") and hasattr(each, "last_epoch"):
                yield from _with_inner_schedulers(each)
