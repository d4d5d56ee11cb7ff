"""Keep `torch.compile` out of our code, where a loop compiles its whole iteration."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    return torch.compiler.disable(function)
