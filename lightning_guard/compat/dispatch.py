"""Dispatch modes, and what an operator's schema says about one call."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_guard.compat.private import Unsupported, private

Op = Any
"""An operator overload such as `aten.log.default`, as a dispatch mode receives it."""

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as _Base
else:
    try:
        from torch.utils._python_dispatch import TorchDispatchMode as _Base
    except ImportError:

        class _Base:
            def __enter__(self) -> None:
                raise Unsupported("this version of torch has no TorchDispatchMode")

            def __exit__(self, *exception: object) -> None: ...


class TorchDispatchMode(_Base):
    """Takes a higher-order op, such as `flex_attention`, whole. It has no schema and no tags."""

    supports_higher_order_operators = True


@private
def _schema(op: Op, part: str) -> list[Any]:
    return [] if op.namespace == "higher_order" else getattr(op._schema, part)


@cache
def argument_defaults(op: Op) -> dict[str, Any]:
    """Return every argument's default, in order. A dispatch mode does not receive defaults."""
    return {argument.name: argument.default_value for argument in _schema(op, "arguments")}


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


@cache
def result_names(op: Op) -> list[str]:
    return [result.name for result in _schema(op, "returns")]


@cache
@private
def op_name(op: Op) -> str:
    """Return `"log"` for `aten.log.default`."""
    return op.name() if op.namespace == "higher_order" else op._schema.name.partition("::")[2]


def written_tensors(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments whose values an operator overwrites."""
    if is_collective(op):  # their schemas do not say so
        return tensors_in(args[:1])
    names = _written_names(op)
    if not names:
        return []
    arguments = all_arguments(op, args, kwargs)
    return tensors_in([arguments.get(name) for name in names])


@cache
@private
def _written_names(op: Op) -> tuple[str, ...]:
    if only_reshapes(op):
        return ()
    # Normalisation kernels update their running statistics without declaring it.
    undeclared = ("running_mean", "running_var") if "backward" not in op_name(op) else ()
    return tuple(
        argument.name
        for argument in _schema(op, "arguments")
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in undeclared
    )


def tensors_in(value: Any) -> list[Tensor]:
    """Flatten an operator's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def is_collective(op: Op) -> bool:
    return "c10d" in op.namespace


@cache
def has_tag(op: Op, tag: str) -> bool:
    return getattr(torch.Tag, tag) in getattr(op, "tags", ())


def is_view(op: Op) -> bool:
    return getattr(op, "is_view", False)


def only_reshapes(op: Op) -> bool:
    return has_tag(op, "inplace_view")


def decomposed(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite op as its parts, or return `NotImplemented` for a primitive one."""
    return op.decompose(*args, **kwargs) if hasattr(op, "decompose") else NotImplemented


def has_compiled_code() -> bool:
    """Say whether `torch.compile` has compiled anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    counters = getattr(utilities, "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


@private
def without_modes() -> AbstractContextManager[Any]:
    """Hide our own ops from the active dispatch modes."""
    return torch.utils._python_dispatch._disable_current_modes()


@cache
def keeps_statistics(op: Op) -> bool:
    return any(argument.name.startswith("running_") for argument in _schema(op, "arguments"))


@private
def is_tracing(types: Sequence[type]) -> bool:
    """Say whether ops run on fake tensors, as when a higher-order op derives its backward."""
    has_fakes = any(kind.__module__.startswith("torch._subclasses") for kind in types)
    return has_fakes or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@cache
def is_a_draw(op: Op) -> bool:
    """Say whether an op returns noise, and not a tensor that it has applied dropout to."""
    applies_it = any("dropout" in name for name in (op_name(op), *argument_defaults(op)))
    is_random = has_tag(op, "nondeterministic_seeded") and not applies_it
    return (is_random and "rrelu" not in op_name(op)) or op_name(op) == "_sobol_engine_draw"


def enters_compiled_code(module: object, function: str) -> bool:
    """Say whether a function is the wrapper that `torch.compile` returns."""
    return module == "torch._dynamo.eval_frame" and function == "compile_wrapper"


def ops_named(name: str) -> list[Op]:
    """Return the overloads behind a function of torch's, such as `relu`."""
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, each) for each in getattr(packet, "overloads", tuple)()]


def has_own_dispatch(kind: type[Tensor]) -> bool:
    """Say whether a tensor subclass runs ops itself, as quantized and distributed tensors do."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
