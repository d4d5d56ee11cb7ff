"""What runs around an optimizer's `step`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from lightning_guard.compat.patching import Method
from lightning_guard.compat.private import private


@private
def has_step_hooks(optimizer: Optimizer) -> bool:
    """Say whether `step` calls any hook, of this optimizer or of all."""
    shared: Any = sys.modules[Optimizer.__module__]
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or shared._global_optimizer_pre_hooks
        or shared._global_optimizer_post_hooks
    )


@contextmanager
def around_steps(optimizer: Optimizer, wrapper: Method) -> Iterator[None]:
    """Like `wrapped`. A hook would not do, since it cannot call an update off.

    A scheduler marks the `step` that it finds, and wraps that method's `__func__`.
    """
    own, original, is_on = vars(optimizer), optimizer.step, True
    shadowed = own.get("step")

    @wraps(type(optimizer).step)
    def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    vars(step).update(getattr(shadowed, "__dict__", {}))
    own["step"] = method = MethodType(step, optimizer)
    try:
        yield
    finally:
        is_on = False
        if own.get("step") is method:  # otherwise a new scheduler has wrapped it, for good
            del own["step"]
            own.update({"step": shadowed} if shadowed else {})
