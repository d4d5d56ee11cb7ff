"""Record a run as a graph of ops and values, each op with its place in the source."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lightning_guard.compat.autograd import is_in_custom_function, running_node_number
from lightning_guard.compat.dispatch import (
    all_arguments,
    is_a_draw,
    is_collective,
    is_view,
    keeps_statistics,
    only_reshapes,
    op_name,
    tensors_in,
)
from lightning_guard.compat.tensors import memory_of, storage_of, stored_values
from lightning_guard.engine.ops.mode import OpCall, OpMode
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.ops.thinning import KEPT_BYTES, Shapes, Thinning

Key = tuple[Site, int]
"""An op's site and how often it has run there before. It pairs the ops of two runs."""


@dataclass(eq=False)
class Call:
    """One op.

    Attributes:
        settings: Its arguments that are plain numbers.
        node: The autograd node whose backward ran it.
        crosses_ranks: It is a gather, or another collective on a tensor that needs a gradient.
        communicates: It is any collective.
        keeps_statistics: It has running statistics of batches, as BatchNorm and quantizers do.
        draws: Its results are random or quasi-random numbers.
        differentiated: Those of its inputs that backward would give a gradient.
        edits_weights: It overwrites a trainable parameter.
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
    keeps_statistics: bool = False
    draws: bool = False
    differentiated: list["Value"] = field(default_factory=list)
    edits_weights: bool = False
    outputs: list["Value"] = field(default_factory=list)

    @property
    def site(self) -> Site:
        return self.key[0]


@dataclass(eq=False)
class Value:
    """A tensor at one moment.

    Attributes:
        call: What produced it, or `None` if it existed before the step.
        tensor: Its elements, or some of them; `None` if they were not kept.
        learned: It depends smoothly on a trainable parameter.
        static: It depends on nothing but parameters.
        place: Its name in the batch or the model, if the trace was told.
    """

    tensor: Tensor | None
    shape: torch.Size
    call: Call | None = None
    learned: bool = False
    static: bool = False
    place: str | None = None
    measurement: Any = None

    @property
    def is_float(self) -> bool:
        """Whether its elements were kept and are floating-point numbers."""
        return self.tensor is not None and self.tensor.is_floating_point()


class Trace(OpMode):
    """The graph of one run.

    Args:
        keep: Which values to keep: "scalars", "all" for as long as they are few, or a part of each.
        roll: An op, which of its inputs to roll by one place, and along which axis.
        measure: Gives each value its `measurement`, as soon as the value is made.

    Attributes:
        runs: How many ops ran at each site.
        is_complete: No value had to be dropped.
    """

    def __init__(
        self,
        root: nn.Module,
        keep: Literal["scalars", "all"] | Thinning = "scalars",
        *,
        roll: tuple[Key, int, int] | None = None,
        measure: Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__(root)
        self.calls: list[Call] = []
        self.runs: Counter[Site] = Counter()
        self.dtypes: set[torch.dtype] = set()
        self.is_complete = True
        self._root, self._keep, self._roll = root, keep, roll
        self._measure = measure
        self._holding: list[Value] = []
        # Calls and values refer to each other, and their tensors must not wait for the collector.
        weakref.finalize(self, _drop_tensors, self._holding)
        self._by_object = WeakTensorKeyDictionary()
        # Autograd hands back other objects for the same memory.
        self._by_memory: dict[tuple[Any, ...], Value] = {}
        self._living_in: dict[int, list[Value]] = {}
        self._last_writer: dict[int, Call] = {}
        self._bytes_left = KEPT_BYTES
        self._weights = {storage_of(p) for p in root.parameters() if p.requires_grad}

    @property
    def shapes(self) -> Shapes:
        return {(c.key, n): value.shape for c in self.calls for n, value in enumerate(c.outputs)}

    def __enter__(self) -> Any:
        for parameter in self._root.parameters():
            learned = parameter.requires_grad
            self._register(parameter, Value(None, parameter.shape, None, learned, static=True))
        return super().__enter__()

    def name(self, tensors: Mapping[str, Tensor]) -> None:
        """Introduce tensors that exist before the step."""
        for place, tensor in tensors.items():
            value = self.value_of(tensor)
            value.place, value.measurement = place, self._measure and self._measure(tensor)

    def on_op(self, event: OpCall) -> Any:
        op, args, kwargs, site = event
        name = op_name(op)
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
        event = event._replace(args=args)
        communicates, written, read = is_collective(op), event.writes, event.reads
        if only_reshapes(op):
            written = read[:1]
        arguments = all_arguments(op, args, kwargs)
        settings = {k: v for k, v in arguments.items() if isinstance(v, (int, float))}
        inputs = [self.value_of(tensor) for tensor in read]
        node = running_node_number()
        crosses = communicates and ("gather" in name or any(t.requires_grad for t in read))
        call = Call(
            len(self.calls), key, name, inputs, settings, node, is_view(op), crosses, communicates
        )
        call.keeps_statistics = keeps_statistics(op)
        call.draws = is_a_draw(op)
        if torch.is_grad_enabled():
            call.differentiated = [v for v, t in zip(inputs, read, strict=True) if t.requires_grad]
        elif is_in_custom_function():
            call.differentiated = inputs
        call.edits_weights = any(storage_of(tensor) in self._weights for tensor in written)
        self.calls.append(call)
        for tensor in written:
            self._before_write(tensor, call)
        result = op(*args, **kwargs)
        for tensor in tensors_in(result) or written:
            is_new = not (written or is_view(op))
            call.outputs.append(self._produced(tensor, call, len(call.outputs), is_new=is_new))
        return result

    def value_of(self, tensor: Tensor) -> Value:
        value = self._by_object.get(tensor) or self._by_memory.get(memory_of(tensor))
        writer = self._last_writer.get(memory_of(tensor)[0])
        if writer and (value is None or value.call is None or value.call.index < writer.index):
            # It was written through another view, perhaps only in part.
            inputs = writer.inputs + ([value] if value else [])
            return self._produced(tensor, replace(writer, inputs=inputs), None, is_new=False)
        return value or self._register(tensor, Value(self._kept(tensor, None), _shape(tensor)))

    def _produced(self, tensor: Tensor, call: Call, position: int | None, *, is_new: bool) -> Value:
        is_smooth = tensor.is_floating_point() or tensor.is_complex()
        learned = is_smooth and any(value.learned for value in call.inputs)
        static = bool(call.inputs) and all(value.static for value in call.inputs)
        if is_new:
            self.dtypes.add(tensor.dtype)
            self._last_writer.pop(memory_of(tensor)[0], None)  # freed memory is used again
            self._spend(tensor)
        kept = self._kept(tensor, (call.key, position))
        value = Value(kept, _shape(tensor), call, learned, static)
        if self._measure and not call.communicates:  # a collective may still be writing it
            value.measurement = self._measure(tensor)
        return self._register(tensor, value)

    def _register(self, tensor: Tensor, value: Value) -> Value:
        self._by_object[tensor] = self._by_memory[memory_of(tensor)] = value
        if value.tensor is not None:
            self._holding.append(value)
            self._living_in.setdefault(storage_of(value.tensor), []).append(value)
        return value

    def _kept(self, tensor: Tensor, place: Any) -> Tensor | None:
        if tensor.numel() == 1 or self._keep == "all":
            return tensor.detach()
        if isinstance(self._keep, Thinning) and not tensor.is_nested:
            return self._keep(tensor.detach(), place) if place else tensor.detach()
        return None

    def _before_write(self, tensor: Tensor, call: Call) -> None:
        storage = memory_of(tensor)[0]
        for value in self._living_in.pop(storage, ()):
            if value.tensor is not None:
                self._spend(value.tensor)
            if value.tensor is not None:
                value.tensor = value.tensor.clone()
        self._last_writer[storage] = call

    def _spend(self, tensor: Tensor) -> None:
        self._bytes_left -= stored_values(tensor).nbytes
        if self._keep == "all" and self._bytes_left < 0:
            self._keep, self.is_complete = "scalars", False
            _drop_tensors(self._holding)


def _drop_tensors(values: list[Value]) -> None:
    for value in values:
        if value.shape.numel() != 1:
            value.tensor = None


def _shape(tensor: Tensor) -> torch.Size:
    return stored_values(tensor).shape if tensor.is_nested else tensor.shape
