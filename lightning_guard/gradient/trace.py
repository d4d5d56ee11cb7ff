"""Record a run as a graph of ops and values, each op with its place in the source."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_guard.runtime.schemas import all_arguments
from lightning_guard.runtime.torch_private import (
    Op,
    TorchDispatchMode,
    is_collective,
    op_name,
    running_node_number,
    storage_id,
    stored_values,
    tensors_in,
    written_tensors,
)
from lightning_guard.step.source import Site, SiteFinder

Key = tuple[Site, int]
"""An op's site and how often it has run there before. It pairs the ops of two runs."""

_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_"})
_SHARE_OF_FREE_MEMORY = 0.2


class TraceTooLarge(Exception):
    """Keeping the values would endanger the run."""


@dataclass(eq=False)
class Call:
    """One op.

    Attributes:
        settings: Its arguments that are plain numbers.
        node: The autograd node whose backward ran it.
        crosses_ranks: It is a gather, or another collective on a tensor that needs a gradient.
        communicates: It is any collective.
    """

    index: int
    key: Key
    name: str
    inputs: list["Value"]
    settings: dict[str, Any]
    node: int | None
    is_view: bool
    crosses_ranks: bool
    communicates: bool
    outputs: list["Value"] = field(default_factory=list)

    @property
    def site(self) -> Site:
        return self.key[0]


@dataclass(eq=False)
class Value:
    """A tensor at one moment.

    Attributes:
        call: What produced it, or `None` if it existed before the step.
        learned: It depends smoothly on a trainable parameter.
        static: It depends on nothing but parameters.
    """

    tensor: Tensor | None
    shape: torch.Size
    call: Call | None = None
    learned: bool = False
    static: bool = False


class Trace(TorchDispatchMode):
    """The graph of one run.

    Args:
        scalars_only: Keep no larger values, so that the run needs no more memory than usual.
        roll: An op, which of its inputs to roll by one place, and along which axis.

    Attributes:
        runs: How many ops ran at each site.
    """

    def __init__(
        self,
        root: nn.Module,
        *,
        scalars_only: bool = False,
        roll: tuple[Key, int, int] | None = None,
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.runs: Counter[Site] = Counter()
        self.dtypes: set[torch.dtype] = set()
        self._root, self._scalars_only, self._roll = root, scalars_only, roll
        self._by_object = WeakTensorKeyDictionary()
        # Autograd hands back other objects for the same memory.
        self._by_memory: dict[tuple[Any, ...], Value] = {}
        self._living_in: dict[int, list[Value]] = {}
        self._last_writer: dict[int, Call] = {}
        self._bytes_left = _SHARE_OF_FREE_MEMORY * psutil.virtual_memory().available

    def __enter__(self) -> Any:
        self._find_site = SiteFinder(self._root)
        for parameter in self._root.parameters():
            learned = parameter.requires_grad
            self._register(parameter, Value(None, parameter.shape, None, learned, static=True))
        return super().__enter__()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(op)
        site = self._find_site(op)
        if name == "detach":
            result = op(*args, **kwargs)
            self._by_object[result] = self.value_of(args[0])
            return result
        key = site, self.runs[site]
        self.runs[site] += 1
        if self._roll is not None and self._roll[0] == key:
            rolled, axis = tensors_in(args)[self._roll[1]], self._roll[2]
            place = next(n for n, argument in enumerate(args) if argument is rolled)
            args = (*args[:place], rolled.roll(1, axis), *args[place + 1 :])
        communicates = is_collective(op)
        written = tensors_in(args[:1]) if communicates else written_tensors(op, args, kwargs)
        read = tensors_in([args[name in _OVERWRITING :], [kwargs[k] for k in kwargs if k != "out"]])
        arguments = all_arguments(op, args, kwargs)
        settings = {k: v for k, v in arguments.items() if isinstance(v, (int, float))}
        inputs = [self.value_of(tensor) for tensor in read]
        node = running_node_number()
        crosses = communicates and ("gather" in name or any(t.requires_grad for t in read))
        call = Call(
            len(self.calls), key, name, inputs, settings, node, op.is_view, crosses, communicates
        )
        self.calls.append(call)
        for tensor in written:
            self._before_write(tensor, call)
        result = op(*args, **kwargs)
        for tensor in tensors_in(result) or written:
            call.outputs.append(self._produced(tensor, call, is_new=not (written or op.is_view)))
        return result

    def value_of(self, tensor: Tensor) -> Value:
        value = self._by_object.get(tensor) or self._by_memory.get(_memory(tensor))
        writer = self._last_writer.get(_memory(tensor)[0])
        if writer and (value is None or value.call is None or value.call.index < writer.index):
            # It was written through another view, perhaps only in part.
            inputs = writer.inputs + ([value] if value else [])
            return self._produced(tensor, replace(writer, inputs=inputs), is_new=False)
        return value or self._register(tensor, Value(self._kept(tensor), _shape(tensor)))

    def _produced(self, tensor: Tensor, call: Call, *, is_new: bool) -> Value:
        is_smooth = tensor.is_floating_point() or tensor.is_complex()
        learned = is_smooth and any(value.learned for value in call.inputs)
        static = bool(call.inputs) and all(value.static for value in call.inputs)
        if is_new:
            self.dtypes.add(tensor.dtype)
            self._last_writer.pop(_memory(tensor)[0], None)  # freed memory is used again
            self._spend(tensor)
        return self._register(
            tensor, Value(self._kept(tensor), _shape(tensor), call, learned, static)
        )

    def _register(self, tensor: Tensor, value: Value) -> Value:
        self._by_object[tensor] = self._by_memory[_memory(tensor)] = value
        if value.tensor is not None:
            self._living_in.setdefault(_memory(tensor)[0], []).append(value)
        return value

    def _kept(self, tensor: Tensor) -> Tensor | None:
        return None if self._scalars_only and tensor.numel() != 1 else tensor.detach()

    def _before_write(self, tensor: Tensor, call: Call) -> None:
        storage = _memory(tensor)[0]
        for value in self._living_in.pop(storage, ()):
            if value.tensor is not None:
                self._spend(value.tensor)
                value.tensor = value.tensor.clone()
        self._last_writer[storage] = call

    def _spend(self, tensor: Tensor) -> None:
        if not self._scalars_only and tensor.device.type != "cuda":  # CUDA raises by itself
            self._bytes_left -= stored_values(tensor).nbytes
            if self._bytes_left < 0:
                raise TraceTooLarge("its values do not fit in memory")


def _shape(tensor: Tensor) -> torch.Size:
    return stored_values(tensor).shape if tensor.is_nested else tensor.shape


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    dense = stored_values(tensor)
    place = dense.storage_offset(), dense.shape, dense.stride(), dense.dtype, tensor.layout
    return storage_id(dense), *place
