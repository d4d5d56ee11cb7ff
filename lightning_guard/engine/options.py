"""Checks of constructor arguments, with errors that list the valid choices."""

import math
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from inspect import iscoroutinefunction
from pkgutil import resolve_name
from typing import Any, TypeVar, get_args

T = TypeVar("T")
Number = TypeVar("Number", bound=float)


def one_of(name: str, value: T, choices: Any) -> T:
    """Return `value` if it is among the `choices`, which may be a `Literal` type."""
    if value not in (valid := get_args(choices) or tuple(choices)):
        near = " or ".join(map(repr, get_close_matches(str(value), map(str, valid))))
        advice = f" Did you mean {near}?" if near else ""
        raise ValueError(
            f"`{name}` must be one of {', '.join(map(repr, valid))}; got {value!r}.{advice}"
        )
    return value


def some_of(name: str, values: Iterable[str] | str, choices: Any) -> tuple[str, ...]:
    """Return some of the `choices` as a tuple. A lone string is one value."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        values = [values]
    return tuple(one_of(name, value, choices) for value in values)


def at_least(name: str, value: Number, minimum: float, *, whole: bool = False) -> Number:
    """Return `value` if it is a number no smaller than `minimum`."""
    is_number = isinstance(value, int if whole else (int, float)) and not isinstance(value, bool)
    if not is_number or math.isnan(value) or value < minimum:
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"`{name}` must be {kind} of at least {minimum}; got {value!r}.")
    return value


def share(name: str, value: float) -> float:
    is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
    if not (is_number and 0 < value <= 1):
        raise ValueError(f"`{name}` must be a number above 0 and at most 1; got {value!r}.")
    return value


def function(name: str, value: str | Callable[..., T] | None) -> Callable[..., T] | None:
    """Return a function that is given as itself or by its import path."""
    try:
        found = resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"`{name}` names {value!r}, which cannot be imported: {error}") from error
    if found is not None and (iscoroutinefunction(found) or not callable(found)):
        raise ValueError(f"`{name}` must be a plain function or its import path; got {value!r}.")
    return found


def flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"`{name}` must be True or False; got {value!r}.")
    return value
