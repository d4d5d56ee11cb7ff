"""Lower the learning rates for the rest of a run, whatever else sets them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_guard.compat.patching import Method, wrapped
from lightning_guard.engine.host import Host

_WRAPPED = ("step", "state_dict")


class Backoff:
    """The optimizers hold the lowered rates, and a scheduler sees its own while it steps.

    Args:
        factor: What the optimizers' rates have already been multiplied by.
    """

    def __init__(self, host: Host, factor: float) -> None:
        self.factor, self._host = factor, host
        self._left_at = {optimizer: _rates(optimizer) for optimizer in host.optimizers}

    @contextmanager
    def kept_by_schedulers(self) -> Iterator[None]:
        with ExitStack() as stack:
            for scheduler in self._host.schedulers:
                step = partial(self._step, scheduler.optimizer)
                stack.enter_context(wrapped(scheduler, "step", step))
                stack.enter_context(wrapped(scheduler, "state_dict", _without_wrappers))
            yield

    def lower(self, factor: float) -> None:
        self.factor *= factor
        self._scale(self._host.optimizers, factor)

    def before_update(self, optimizer: Optimizer) -> None:
        """Lower a rate that the user's code has set anew, but not one that it has only decayed."""
        pairs = zip(_rates(optimizer), self._left_at.get(optimizer, ()), strict=False)
        for group, (rate, ours) in zip(optimizer.param_groups, pairs, strict=False):
            if rate and ours and rate > ours / math.sqrt(self.factor):
                group["lr"] *= self.factor
        self._left_at[optimizer] = _rates(optimizer)

    def _step(self, optimizer: Optimizer, step: Method, *args: Any, **kwargs: Any) -> Any:
        self.before_update(optimizer)
        self._scale([optimizer], 1 / self.factor)
        try:
            return step(*args, **kwargs)
        finally:
            self._scale([optimizer], self.factor)

    def _scale(self, optimizers: list[Optimizer], factor: float) -> None:
        scaled: set[Tensor] = set()  # groups and optimizers may share one tensor as their rate
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            if isinstance(rate := group.get("lr"), Tensor):
                scaled.add(rate if rate in scaled else rate.mul_(factor))
            elif rate is not None:
                group["lr"] = rate * factor
        self._left_at |= {optimizer: _rates(optimizer) for optimizer in optimizers}


def _rates(optimizer: Optimizer) -> list[float | None]:
    """Return the learning rates, with `None` for a tensor, since reading one is a sync."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [None if isinstance(rate, Tensor) else rate for rate in rates]


def _without_wrappers(state_dict: Method) -> dict[str, Any]:
    """Leave our wrappers out of a scheduler's state, which is its `__dict__`."""
    return {key: value for key, value in state_dict().items() if key not in _WRAPPED}
