"""Record where the values of some parameters go in a step, and how far gradients come back."""

import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_guard.checks.update.trace.watcher import Watcher
from lightning_guard.compat.autograd import is_in_custom_function
from lightning_guard.compat.dispatch import has_tag, ops_named, tensors_in, without_modes
from lightning_guard.compat.tensors import parameter_registry, stored_values
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site

# These take only a shape, a dtype or a device: from their first argument, or from the others.
_LIKE_THE_FIRST = re.compile(r"new(_\w+)?|\w+_like|grad")
_LIKE_THE_OTHERS = re.compile(r"to|\w+_as")
_TO_PYTHON = ("item", "float", "int", "complex", "tolist", "numpy", "array")


@dataclass(eq=False)
class Function:
    """One call of an `autograd.Function`, inside which no graph is recorded.

    Attributes:
        has_graph: Its result turned out to be part of one.
    """

    site: Site
    has_graph: bool = False


@dataclass(eq=False)
class Call:
    """A call that read a followed value.

    Attributes:
        is_declared: It ran under the user's `no_grad`.
        is_switched_off: It multiplies by a plain 0.
        is_elementwise: It is a function of one tensor with several elements, such as `relu`.
        takes_weights: One of its arguments is a parameter.
        factors: Whether each followed argument was not all zeros, if there are several.
    """

    site: Site
    function: Function | None
    is_declared: bool
    is_switched_off: bool
    is_elementwise: bool
    takes_weights: bool
    factors: list[Tensor]


@dataclass(eq=False)
class Value:
    """A followed parameter, or a tensor that was computed from one.

    Attributes:
        inputs: Each with whether the call lost its graph.
        arrivals: For each gradient that reached it, whether that was not all zeros. `None` for a
            value that was never used as part of a graph.
    """

    name: str | None = None
    call: Call | None = None
    inputs: list[tuple["Value", bool]] = field(default_factory=list)
    arrivals: list[Tensor] | None = None


class Backward(NamedTuple):
    """A backward pass, with those of its losses that are followed."""

    losses: list[Value]
    sizes: list[Tensor]


class _Inputs(NamedTuple):
    call: Call
    values: list[tuple[Value, bool]]


class Flow(Watcher):
    """Keeps no tensor alive, and reads none.

    Attributes:
        values: In the order in which they were made.
        escapes: Values that left torch as Python numbers or arrays before some backward pass.
    """

    def __init__(self, root: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(root)
        self.values: list[Value] = []
        self.passes: list[Backward] = []
        self.escapes: list[Value] = []
        self.sources = {name: self._new(Value(name)) for name in parameters}
        self.hooks = ExitStack()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        # Sharding and reruns put other tensors in a parameter's place.
        self._slots = [
            (parameter_registry(owner), key, self._names[id(parameter)])
            for owner in root.modules()
            for key, parameter in owner.named_parameters(recurse=False)
            if id(parameter) in self._names
        ]
        self._followed: Any = WeakIdKeyDictionary()
        self._unsettled: list[Value] = []
        self._function: tuple[FrameType, Function] | None = None

    def before(self, call: FunctionCall) -> _Inputs | None:
        tensors = _tensors_read(call)
        followed = [(each, value) for each in tensors if (value := self._value_of(each))]
        if not followed and not call.runs_backward:
            return None
        function = self._enclosing_function()
        for tensor, value in followed:
            self._note_use(tensor, value, function)
        if call.runs_backward and call.name == "backward":
            losses = tensors_in(call.args[:1])
            sizes = [loss.detach().abs().sum() for loss in losses]
            self.passes.append(Backward(list(filter(None, map(self._value_of, losses))), sizes))
            self.escapes, self._unsettled = self.escapes + self._unsettled, []
            return None
        in_graph = [tensor for tensor, _ in followed if tensor.requires_grad]
        scalars = [each for each in call.args if type(each) in (int, float)]
        noted = Call(
            site=self.site(call.name),
            function=function,
            is_declared=not (torch.is_grad_enabled() or function),
            is_switched_off=call.name in ("mul", "rmul", "imul") and 0 in scalars,
            is_elementwise=len(tensors) == 1
            and tensors[0].numel() > 1
            and _is_pointwise(call.name),
            takes_weights=any(isinstance(each, nn.Parameter) for each in tensors),
            factors=list(map(_has_nonzero, in_graph)) if len(in_graph) > 1 else [],
        )
        return _Inputs(noted, [(value, tensor.requires_grad) for tensor, value in followed])

    def after(self, call: FunctionCall, noted: _Inputs, result: Any) -> None:
        if call.name in _TO_PYTHON and not tensors_in(result):
            self._unsettled.append(self._new(Value(None, noted.call, noted.values)))
            return
        given = tensors_in(call.args)
        outputs = [each for each in tensors_in(result) if all(each is not other for other in given)]
        for written in tensors_in(call.args[:1]) if call.is_in_place else ():
            outputs += tensors_in([written, written._base])
        for output in outputs:
            inputs = [(v, had_graph and not output.requires_grad) for v, had_graph in noted.values]
            if earlier := self._followed.get(output):
                inputs.append((earlier, False))
            self._followed[output] = self._new(Value(None, noted.call, inputs))

    def _new(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def _value_of(self, tensor: Tensor) -> Value | None:
        name = self._names.get(id(tensor))
        if name is None and isinstance(tensor, nn.Parameter):
            name = next((n for slots, key, n in self._slots if slots.get(key) is tensor), None)
        return self._followed.get(tensor) if name is None else self.sources[name]

    def _note_use(self, tensor: Tensor, value: Value, function: Function | None) -> None:
        """A custom function's result joins the graph only after the call that made it."""
        if not tensor.requires_grad or value.arrivals is not None:
            return
        if value.call and value.call.function:
            if value.call.function is function:
                return
            value.call.function.has_graph = True
        arrivals: list[Tensor] = []
        value.arrivals = arrivals

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._safely(lambda: arrivals.append(_has_nonzero(gradient)))

        self.hooks.callback(tensor.register_hook(note).remove)

    def _enclosing_function(self) -> Function | None:
        frame: FrameType | None = sys._getframe(1) if is_in_custom_function() else None
        outermost = None
        while frame is not None:
            if frame.f_code is _APPLY:
                outermost = frame
            frame = frame.f_back
        if outermost is None:
            self._function = None
        elif self._function is None or self._function[0] is not outermost:
            name = outermost.f_locals["cls"].__name__
            self._function = outermost, Function(self._sites.at(outermost, name))
        return self._function[1] if self._function else None


_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def _tensors_read(call: FunctionCall) -> list[Tensor]:
    arguments = [*call.args, *call.kwargs.values()]
    if _LIKE_THE_FIRST.fullmatch(call.name) and not call.runs_backward:
        return tensors_in(arguments[1:])
    return tensors_in(arguments[:1] if _LIKE_THE_OTHERS.fullmatch(call.name) else arguments)


@cache
def _is_pointwise(name: str) -> bool:
    return any(has_tag(op, "pointwise") for op in ops_named(name))


def _has_nonzero(tensor: Tensor) -> Tensor:
    # Selective checkpointing counts the ops that it sees.
    with without_modes(), torch.no_grad():
        return stored_values(tensor).any()
