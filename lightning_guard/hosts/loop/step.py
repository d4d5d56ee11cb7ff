"""Call the user's loss function again, under the conditions that it was called in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_guard.compat.patching import do_nothing, replaced
from lightning_guard.engine.batches.tree import to_device
from lightning_guard.engine.host import Host
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.state.stand_ins import muted, muted_logger
from lightning_guard.engine.step import Observer, Step, loss_of
from lightning_guard.hosts.isolation import logging_muted, twin_parameters
from lightning_guard.hosts.loop.accelerate import accelerates_autocast, without_accelerates_autocast
from lightning_guard.hosts.loop.parts import Parts
from lightning_guard.hosts.loop.private import LOGGERS, as_fabrics_backward


@dataclass(kw_only=True)
class LoopStep(Step):
    """A call of `function(batch, *others)`. A replay has no host.

    Attributes:
        has_gradients: Grad mode was on around the real step. A rerun comes later, and elsewhere.
        autocast: Likewise autocast's dtype, if it was on for the model's device.
    """

    function: Callable[..., Any]
    parts: Parts
    has_gradients: bool = True
    autocast: torch.dtype | None = None
    host: Host | None = None

    updates_itself = draws_batches = False
    may_ignore_batch = True

    @property
    def code(self) -> object:
        """Identifies the function. A lambda that is made anew for each batch keeps its code."""
        inner = getattr(self.function, "func", self.function)
        return getattr(inner, "__code__", type(inner))

    @property
    def is_sharded(self) -> bool:
        return self.host is not None and self.host.parallelism.is_sharded

    @property
    def real_steps(self) -> int | None:
        return max(self.host.total_batch_idx, 0) if self.host else None

    @property
    def is_stopping(self) -> bool:
        return self.host is not None and self.host.is_stopping

    def run(self, batch: Any, observer: Observer) -> None:
        with (
            torch.set_grad_enabled(self.has_gradients),
            torch.autocast(self.parts.device.type, self.autocast, self.autocast is not None),
        ):
            output = self.function(batch, *self.others)
        if not self.is_training:
            return observer.on_output(output)
        loss = self.loss_in(output)
        factor = None if loss is None else observer.on_loss(loss)
        observer.on_output(loss)
        if loss is not None and factor is not None:
            with torch.enable_grad():
                (loss if factor == 1 else loss * factor).backward()
            observer.on_gradients()
            observer.on_update(None)
        return None

    def loss_in(self, output: Any) -> Tensor | None:
        """Return the loss from a tensor, a mapping with "loss" or a tuple."""
        if not (isinstance(output, (tuple, list)) and output):
            return loss_of(output)
        # In a probe on one sample, the logits may be one number too.
        places, key = self.parts.loss_places, (self.code, len(output))
        if key not in places and (place := _place_of_loss(output)) is not None:
            places[key] = place
        return loss_of(output[places.get(key, 0)])

    def roots(self) -> list[Any]:
        return [self.function, *self.others, *self.parts.optimizers]

    @contextmanager
    def isolated(self) -> Iterator[None]:
        parts, fabric = self.parts, self.parts.fabric
        if self.host is not None and (engine := self.host.parallelism.opaque_engine):
            raise CannotRerun(f"a step cannot be rerun under {engine}")
        with ExitStack() as stack:
            stack.enter_context(logging_muted(self.module))
            stack.enter_context(_without_cached_casts())
            stack.enter_context(as_fabrics_backward())
            if fabric is not None:
                for name in ("log", "log_dict", "print", "save"):
                    stack.enter_context(replaced(fabric, name, muted(getattr(fabric, name))))
                loggers = [muted_logger(each, DummyLogger().experiment) for each in fabric.loggers]
                stack.enter_context(replaced(fabric, LOGGERS, loggers))
            for wrapper in parts.replicas:
                stack.enter_context(replaced(wrapper, "forward", partial(_run_inner, wrapper)))
            if parts.replicas:
                replicated = nn.ModuleList(wrapper.module for wrapper in parts.replicas)
                stack.enter_context(twin_parameters(replicated, parts.optimizers))
            yield

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        precision = getattr(self.parts.strategy, "precision", None)
        is_mixed = getattr(precision, "precision", "").endswith("-mixed")
        with (
            replaced(self, "autocast", None),
            replaced(precision, "forward_context", nullcontext) if is_mixed else nullcontext(),
            without_accelerates_autocast(self.module),
        ):
            yield

    def setting(self) -> dict[str, Any]:
        dtype = self.autocast or accelerates_autocast(self.module)
        return {
            "precision": precision_of(self.parts),
            "trainer": {},
            "loop": {"autocast": dtype},
            "versions": {"lightning": lightning.__version__},
        }


def precision_of(parts: Parts) -> str:
    """Name the precision that Fabric gives the model's forward pass."""
    return parts.strategy.precision.precision if parts.strategy else "32-true"


def _place_of_loss(members: Sequence[Any]) -> int | None:
    """The loss comes first, or else it is the only number that has a gradient."""
    losses = [
        (place, loss) for place, each in enumerate(members) if (loss := loss_of(each)) is not None
    ]
    numbers = [(place, loss) for place, loss in losses if loss.numel() == 1 and loss.requires_grad]
    numbers = [each for each in numbers if each[1].ndim == 0] or numbers
    return numbers[0][0] if len(numbers) == 1 or (numbers and numbers[0][0] == 0) else None


def _run_inner(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """Stand in for DDP's forward pass, which talks to the other ranks and arms its reducer."""
    if wrapper.device_ids:
        args, kwargs = to_device((args, kwargs), wrapper.device)
    return wrapper.module(*args, **kwargs)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    """Switch autocast's cache off, or the real step would reuse the weights that a rerun cast."""
    was_on = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with replaced(torch, "set_autocast_cache_enabled", do_nothing):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_on)
