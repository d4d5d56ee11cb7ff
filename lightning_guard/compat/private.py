"""The signal that a private name which a feature needs is gone."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Unsupported(RuntimeError):
    """This version of torch or Lightning lacks a private name that we use."""


def private(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that uses private names, and explain it when one has disappeared."""

    @wraps(function)
    def explained(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise Unsupported(
                f"this version of torch or Lightning lacks a private name that we need ({error})"
            ) from error

    return explained
