"""Private torch names for tensors, autograd and dispatch modes."""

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
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:

        class TorchDispatchMode:
            def __enter__(self) -> None:
                raise Unsupported("this version of torch has no TorchDispatchMode")

            def __exit__(self, *exception: object) -> None: ...


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_values(tensor: Tensor) -> Tensor:
    """Return the dense tensor behind a sparse, nested or sharded one, without copying."""
    tensor = local_part(tensor)
    if tensor.is_sparse:
        return tensor._values()
    return tensor.values() if tensor.layout != torch.strided or tensor.is_nested else tensor


def stored_indices(tensor: Tensor) -> Tensor:
    """Return a sparse COO tensor's indices, coalesced or not."""
    return tensor._indices()


def version_of(tensor: Tensor) -> int:
    """Return the count of in-place edits. Edits through `.data` do not count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identify a dense tensor's memory while it lives; views share the identity."""
    return tensor.untyped_storage()._cdata


def storage_of(tensor: Tensor) -> int:
    """Like `storage_id`, for a tensor of any layout."""
    return id(tensor) if tensor.is_mkldnn else storage_id(stored_values(tensor))


def memory_of(tensor: Tensor) -> tuple[Any, ...]:
    """Identify the elements that a tensor shows. The storage comes first."""
    if tensor.is_mkldnn:
        return (id(tensor),)
    dense = stored_values(tensor)
    place = dense.storage_offset(), dense.shape, dense.stride(), dense.dtype, tensor.layout
    return storage_id(dense), *place


@private
def without_modes() -> AbstractContextManager[Any]:
    """Hide our own ops from the active dispatch modes."""
    return torch.utils._python_dispatch._disable_current_modes()


@private
def own_store(prefix: str) -> Any:
    """Return a corner of the key-value store by which the ranks have found each other."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def norms(
    tensors: Sequence[Tensor], dtype: torch.dtype | None = None, order: int = 2
) -> Sequence[Tensor]:
    """Return each dense tensor's norm, in one kernel where the device has one."""
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(list(tensors), order, dtype=dtype)
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


def clones(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Copy dense tensors that need no gradient, in one call where torch has one."""
    if tensors and hasattr(torch, "_foreach_clone"):
        return torch._foreach_clone(list(tensors))
    return [tensor.clone() for tensor in tensors]


@private
def newest_node_number() -> int:
    """Return the sequence number of the autograd node that this thread made last."""
    return torch._C._autograd._get_sequence_nr() - 1


@private
def running_node_number() -> int | None:
    """Return the sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


@private
def op_name(op: Op) -> str:
    """Return `"log"` for `aten.log.default`."""
    return op._schema.name.partition("::")[2]


@private
def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of one call under the names of the operator's schema."""
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def written_tensors(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that an operator overwrites."""
    names = _written_names(op)
    if not names:
        return []
    arguments = named_arguments(op, args, kwargs)
    return tensors_in([arguments.get(name) for name in names])


@cache
@private
def _written_names(op: Op) -> tuple[str, ...]:
    # Normalisation kernels update their running statistics without declaring it.
    undeclared = ("running_mean", "running_var") if "backward" not in op_name(op) else ()
    return tuple(
        argument.name
        for argument in op._schema.arguments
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


@private
def write_summary(writer: Any, summary: Any, step: int) -> None:
    """Add a `Summary` proto to a `SummaryWriter`, which has no public method for it."""
    writer._get_file_writer().add_summary(summary, step)


def decomposed(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite op as its parts, or return `NotImplemented` for a primitive one."""
    return op.decompose(*args, **kwargs) if hasattr(op, "decompose") else NotImplemented


def has_compiled_code() -> bool:
    """Say whether `torch.compile` has compiled anything in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    counters = getattr(utilities, "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))


def unscales_in_step(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether a GradScaler leaves the unscaling to this (fused) optimizer's own kernel."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def buffer_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def child_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def parameter_registry(module: torch.nn.Module) -> dict[str, Any]:
    return _as_dict(module._parameters)


def _as_dict(registry: Any) -> dict[str, Any]:
    """Return a module's live registry, or for TorchScript a copy of its entries."""
    return registry if isinstance(registry, dict) else dict(registry.items())
