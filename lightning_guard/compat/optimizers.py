"""What runs around an optimizer's `step`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from lightning_guard.compat.patching import Method


@contextmanager
def around_steps(optimizer: Optimizer, wrapper: Method) -> Iterator[None]:
    """Wrap `step` as `wrapped` would. A hook would not do, since it cannot cancel an update.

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
