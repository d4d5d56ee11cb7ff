"""Record where the values of some parameters go in a step, and how far gradients come back."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_guard.compat.autograd import newest_node_number, node_number
from lightning_guard.compat.dispatch import has_tag, ops_named, tensors_in, without_modes
from lightning_guard.compat.tensors import memory_of, parameter_registry, storage_key, stored_values
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.ops.code_owner import is_within
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.observe.call_listener import Around, CallListener
from lightning_guard.observe.gradient_flow.contexts import CustomFunctions, NoGradBlocks
from lightning_guard.observe.gradient_flow.graph import (
    BackwardCall,
    CustomCall,
    FlowCall,
    FlowValue,
)

# These take only a shape, a dtype or a device: from their first argument, or from the others.
_LIKE_THE_FIRST = re.compile(r"new(_\w+)?|\w+_like|grad")
_LIKE_THE_OTHERS = re.compile(r"to|\w+_as")
_PRODUCTS = re.compile(r"[ri]?(mat)?mul|\w*(mm|mv|dot|linear)|conv\w+|einsum|outer|kron")
_TO_PYTHON = ("item", "float", "int", "complex", "tolist", "numpy", "array")
_DRAWS = ("normal", "bernoulli", "poisson")
"""Their results stay in the graph, and autograd defines their derivatives as 0."""


class FlowRecorder(CallListener):
    """Records the graph of everything that is computed from some parameters.

    It keeps none of the step's tensors alive, and causes no sync.

    Attributes:
        values: In the order in which they were made.
        escapes: Values that left torch as Python numbers or arrays before some loss was made.
        has_seen_use: Some followed value has joined a graph.
    """

    def __init__(self, root: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        super().__init__(root)
        self.values: list[FlowValue] = []
        self.passes: list[BackwardCall] = []
        self.escapes: list[FlowValue] = []
        self.sources = {name: self._new(FlowValue()) for name in parameters}
        self.hooks, self.has_seen_use = ExitStack(), False
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        # Sharding and reruns put other tensors in a parameter's place.
        self._slots = [
            (parameter_registry(owner), key, name)
            for path, owner in root.named_modules()
            for key in parameter_registry(owner)
            if (name := f"{path}.{key}".removeprefix(".")) in parameters
        ]
        self._followed: Any = WeakIdKeyDictionary()
        self._memories = _Memories()
        for name, parameter in parameters.items():
            self._memories.add(parameter, self.sources[name])
        self._unsettled: list[tuple[int, FlowValue]] = []  # each with autograd's newest node
        self._returned_at: float | None = None
        self._no_grad = NoGradBlocks()
        self._functions = CustomFunctions(self._sites)

    def step_ended(self, output: Any) -> None:
        """Take what the step returned, which the host may still divide before backward."""
        self._returned_at = _made_at(tensor_leaves(output).values())

    def around(self, call: FunctionCall) -> Around:
        if call.name == "set_grad_enabled":
            self._no_grad.switched(call.args[0])
            return
        tensors = _tensors_read(call)
        followed = [(each, value) for each in tensors if (value := self._value_of(each))]
        if not followed and not call.runs_backward:
            return
        function = self._functions.enclosing()
        for tensor, value in followed:
            self._note_use(tensor, value, function)
        if call.runs_backward and call.name == "backward":
            self._note_pass(tensors_in(call.args[:1]))
            return
        in_graph = [tensor for tensor, _ in followed if tensor.requires_grad]
        is_product = len(in_graph) > 1 and _PRODUCTS.fullmatch(call.name)
        scalars = [each for each in call.args if type(each) in (int, float)]
        is_alone = len(tensors) == 1 and tensors[0].numel() > 1
        is_hidden = self._no_grad.is_hidden
        is_off = self._no_grad.is_users if function else not is_hidden
        noted = FlowCall(
            site=self.site(call.name),
            function=None if is_hidden else function,
            is_declared=is_off and not torch.is_grad_enabled(),
            is_switched_off=call.name in ("mul", "rmul", "imul") and 0 in scalars,
            is_elementwise=is_alone and _is_pointwise(call.name),
            is_layer=any(map(_is_trainable_matrix, tensors)),
            factors=list(map(_has_nonzero, in_graph)) if is_product else [],
        )
        read = [(value, tensor.requires_grad) for tensor, value in followed]
        result = yield call
        if call.name in _TO_PYTHON and not tensors_in(result):
            escape = self._new(FlowValue(noted, read))
            self._unsettled.append((newest_node_number(), escape))
            return
        given = tensors_in(call.args)
        outputs = [each for each in tensors_in(result) if all(each is not other for other in given)]
        for written in tensors_in(call.args[:1]) if _writes_first_argument(call) else ():
            outputs += tensors_in([written, written._base])
        for output in outputs:
            self.has_seen_use |= output.requires_grad
            loses_graph = not output.requires_grad or call.name in _DRAWS
            inputs = [(value, had_graph and loses_graph) for value, had_graph in read]
            if earlier := self._followed.get(output):
                inputs.append((earlier, False))
            self._followed[output] = value = self._new(FlowValue(noted, inputs))
            # A call with several results may return a view of an argument that we do not follow.
            if output._base is None or output._base in self._followed:
                self._memories.add(output, value)

    def _new(self, value: FlowValue) -> FlowValue:
        self.values.append(value)
        return value

    def _value_of(self, tensor: Tensor) -> FlowValue | None:
        name = self._names.get(id(tensor))
        if name is None and isinstance(tensor, nn.Parameter):
            name = next((n for slots, key, n in self._slots if slots.get(key) is tensor), None)
        if name is not None:
            return self.sources[name]
        if tensor not in self._followed and (inside := self._memories.find(tensor)):
            call = FlowCall(self.site(type(tensor).__name__), is_wrapping=True)
            call.is_declared = self._no_grad.is_users
            self._followed[tensor] = self._new(FlowValue(call, [(inside, True)]))
        return self._followed.get(tensor)

    def _note_pass(self, losses: list[Tensor]) -> None:
        sizes = [loss.detach().abs().sum() for loss in losses]
        self.passes.append(BackwardCall(list(filter(None, map(self._value_of, losses))), sizes))
        made_at = _made_at(losses) if self._returned_at is None else self._returned_at
        # What left torch after the loss was made is only logged, unless another loss follows.
        self.escapes += [value for left_at, value in self._unsettled if left_at < made_at]
        self._unsettled = [each for each in self._unsettled if each[0] >= made_at]

    def _note_use(self, tensor: Tensor, value: FlowValue, function: CustomCall | None) -> None:
        """Hook a value at its first use. A custom function's result has no graph before that."""
        if not tensor.requires_grad or value.arrivals is not None:
            return
        if value.call and value.call.function:
            if value.call.function is function:
                return
            value.call.function.has_graph = True
        value.arrivals = []

        def note(gradient: Tensor | None) -> None:
            if gradient is not None:
                self._safely(_note_arrival, value, gradient)

        self.hooks.callback(tensor.register_hook(note).remove)


class _Memories:
    """Finds a value again in a new leaf, as `nn.Parameter(x)` and `weight.data = x` make one."""

    def __init__(self) -> None:
        self._by_storage: Any = WeakIdKeyDictionary()

    def add(self, tensor: Tensor, value: FlowValue) -> None:
        with suppress(RuntimeError):  # inside `vmap` a tensor has no memory
            if _is_plain(tensor):
                self._by_storage.setdefault(storage_key(tensor), {})[memory_of(tensor)] = value

    def find(self, tensor: Tensor) -> FlowValue | None:
        with suppress(RuntimeError):
            if tensor.is_leaf and _is_plain(tensor):
                return self._by_storage.get(storage_key(tensor), {}).get(memory_of(tensor))
        return None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided


def _is_trainable_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor.ndim > 1


def _tensors_read(call: FunctionCall) -> list[Tensor]:
    arguments = [*call.args, *call.kwargs.values()]
    if _LIKE_THE_FIRST.fullmatch(call.name) and not call.runs_backward:
        return tensors_in(arguments[1:])
    return tensors_in(arguments[:1] if _LIKE_THE_OTHERS.fullmatch(call.name) else arguments)


def _writes_first_argument(call: FunctionCall) -> bool:
    is_collective = is_within(getattr(call.function, "__module__", None), ("torch.distributed",))
    return call.is_in_place or call.kwargs.get("inplace") is True or is_collective


def _made_at(losses: Iterable[Tensor]) -> float:
    """Return the number of the newest loss's autograd node. A leaf counts as newer than any."""
    numbers = [node_number(each.grad_fn) for each in losses if each.requires_grad]
    return max((math.inf if each is None else each for each in numbers), default=math.inf)


@cache
def _is_pointwise(name: str) -> bool:
    return any(has_tag(op, "pointwise") for op in ops_named(name))


def _has_nonzero(tensor: Tensor) -> Tensor:
    # Selective checkpointing counts the ops that it sees.
    with without_modes(), torch.no_grad():
        return stored_values(tensor).any()


def _note_arrival(value: FlowValue, gradient: Tensor) -> None:
    assert value.arrivals is not None
    value.arrivals.append(_has_nonzero(gradient))
    if value.call and value.call.is_elementwise and gradient.is_floating_point():
        with without_modes(), torch.no_grad():
            if (values := stored_values(gradient)).numel():
                # A mask gives zeros, and with those the sum of the extremes is the common value.
                low, high = values.aminmax()
                common = torch.where(low == high, low, low + high)
                value.is_term = ((values == 0) | (values == common)).all()
