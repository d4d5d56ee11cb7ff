"""What an operator's schema says about one call, and changes to that call."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from lightning_guard.compat.private import private
from lightning_guard.compat.tensors import Op


@cache
@private
def argument_defaults(op: Op) -> dict[str, Any]:
    """Return every argument's default, in order. A dispatch mode does not receive defaults."""
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def all_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of one call by name, with the defaults filled in."""
    defaults = argument_defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def call_with(op: Op, args: Sequence[Any], kwargs: dict[str, Any], **changes: Any) -> Any:
    """Call an operator with some of its arguments replaced."""
    positional = [
        changes.pop(name, given) for name, given in zip(argument_defaults(op), args, strict=False)
    ]
    return op(*positional, **(kwargs | changes))
