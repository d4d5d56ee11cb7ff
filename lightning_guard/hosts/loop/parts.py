"""The objects that a loop trains with: those that the user hands over, and those around them."""

import gc
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_guard.compat.dataloader import WorkersIterator, workers_of
from lightning_guard.hosts.loop.accelerate import accelerates_scaler
from lightning_guard.hosts.loop.private import (
    fabric_classes,
    is_in_join,
    strategy_of,
    without_fabric,
)

T = TypeVar("T")
Models = nn.Module | Mapping[str, nn.Module] | Iterable[nn.Module]

_MODEL = "`model` must be a torch.nn.Module, or a list or dict of them; got {!r}."
_OPTIMIZER = "`optimizer` must be a torch optimizer, or a list or dict of them; got {!r}."
_NO_FABRIC = (
    "Fabric has set up this model, so pass it too: `watch(model, optimizer, fabric=fabric)`."
)
_DEEPSPEED = (
    "Nothing was checked: DeepSpeed runs the backward pass and the update inside its own engine.",
    "Train for a few hundred steps without DeepSpeed to have the run checked.",
)
_UNEVEN_INPUTS = (
    "The loop was not watched: under DDP's `join`, a rank that has run out of batches would not "
    "answer the others.",
    "Give all ranks the same number of batches.",
)


@dataclass
class Parts:
    """A loop's model, optimizers and so on, without the wrappers of Fabric, DDP and `compile`.

    Attributes:
        module: The model. Several are held in a `ModuleDict` or a `ModuleList` of ours.
        strategy: The strategy of the Fabric that has set up the model.
        has_deepspeed: DeepSpeed's engine runs the model, and not through Fabric.
        replicas: Every DDP wrapper in the process, since a step may reach any of them.
        other_scalers: Those that the user has not handed over.
        has_workers: Some DataLoader has started several workers.
        loss_places: Where in its tuple each function of the loop returns the loss.
    """

    module: nn.Module
    optimizers: list[Optimizer] = field(default_factory=list)
    scaler: GradScaler | None = None
    fabric: Any = None
    strategy: Any = None
    has_deepspeed: bool = False
    schedulers: list[Any] = field(default_factory=list)
    replicas: list[DistributedDataParallel] = field(default_factory=list)
    other_scalers: list[GradScaler] = field(default_factory=list)
    has_workers: bool = False
    loss_places: dict[object, int] = field(default_factory=dict)

    @classmethod
    def of_model(cls, model: Models) -> "Parts":
        models = _each(model, nn.Module, _MODEL)
        bare = list(map(_unwrapped, models))
        if isinstance(model, Mapping):
            module: nn.Module = nn.ModuleDict(dict(zip(model, bare, strict=True)))
        else:
            module = bare[0] if isinstance(model, nn.Module) else nn.ModuleList(bare)
        strategies = (strategy_of(inner) for each in models for inner in each.modules())
        return cls(module, strategy=next(filter(None, strategies), None))

    @classmethod
    def checked(cls, model: Models, optimizer: Any, fabric: Any, scaler: Any) -> "Parts":
        parts = cls.of_model(model)
        given = _each(optimizer, Optimizer, _OPTIMIZER)
        parts.optimizers = list(dict.fromkeys(map(real_optimizer, given)))
        scaler = scaler or accelerates_scaler(given[0])
        if scaler is not None and not isinstance(scaler, GradScaler):
            raise TypeError(f"`scaler` must be a torch.amp.GradScaler; got {scaler!r}.")
        if fabric is not None:
            if not isinstance(fabric, fabric_classes("fabric", "Fabric")):
                raise TypeError(f"`fabric` must be a lightning.Fabric; got {fabric!r}.")
            parts.fabric, parts.strategy = fabric, fabric.strategy
            scaler = scaler or getattr(fabric.strategy.precision, "scaler", None)
        elif parts.strategy is not None:
            raise ValueError(_NO_FABRIC)
        else:
            parts.has_deepspeed = parts.has_module("DeepSpeedEngine")
        parts.scaler = scaler if scaler is not None and scaler.is_enabled() else None
        return parts

    @property
    def device(self) -> torch.device:
        return next((each.device for each in self.module.parameters()), torch.device("cpu"))

    @property
    def obstacle(self) -> tuple[str, str] | None:
        """Why no check can follow this loop, and what to do about it."""
        if self.has_deepspeed:
            return _DEEPSPEED
        return _UNEVEN_INPUTS if any(map(is_in_join, self.replicas)) else None

    def has_module(self, class_name: str) -> bool:
        return any(type(each).__name__ == class_name for each in self.module.modules())

    def look_around(self) -> None:
        """Search the heap for DDP wrappers, scalers and schedulers, to which no model refers."""
        found = _instances(DistributedDataParallel, GradScaler, LRScheduler, WorkersIterator)
        self.replicas = _among(found, DistributedDataParallel)
        self.other_scalers = [each for each in _among(found, GradScaler) if each is not self.scaler]
        self.has_workers = any(workers_of(each) > 1 for each in _among(found, WorkersIterator))
        own = [
            each
            for each in _among(found, LRScheduler)
            if real_optimizer(vars(each).get("optimizer")) in self.optimizers
        ]
        # One that chains others, or runs them in turn, steps them itself.
        members = (value for each in own for value in vars(each).values())
        inner = {id(m) for value in members if isinstance(value, (list, tuple)) for m in value}
        self.schedulers = [each for each in own if id(each) not in inner]


def real_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside a wrapper that has no state of its own.

    Accelerate's ignores `step` while it accumulates, so only the inner one shows the updates.
    """
    optimizer = without_fabric(optimizer)
    for inner in getattr(optimizer, "__dict__", {}).values():
        if isinstance(inner, Optimizer) and inner.state is getattr(optimizer, "state", None):
            return real_optimizer(inner)
    return optimizer


def _each(value: Any, kind: type[T], complaint: str) -> list[T]:
    values = list(value.values()) if isinstance(value, Mapping) else value
    values = list(values) if isinstance(values, (list, tuple)) else [values]
    if not (values and all(isinstance(each, kind) for each in values)):
        raise TypeError(complaint.format(value))
    return values


def _unwrapped(model: nn.Module) -> nn.Module:
    """Take off the wrappers, so that findings give the names that the model's own code uses."""
    if isinstance(model, (DistributedDataParallel, nn.DataParallel)):
        return _unwrapped(model.module)
    inner = dict(model.named_children()).get("_orig_mod", without_fabric(model))
    return model if inner is model else _unwrapped(inner)


def _instances(*kinds: type) -> list[Any]:
    """Return all live instances, which the garbage collector lists as referring to their class."""
    classes = list(kinds)
    for each in classes:
        classes += each.__subclasses__()
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), kinds)]


def _among(values: list[Any], kind: type[T]) -> list[T]:
    return [each for each in values if isinstance(each, kind)]
