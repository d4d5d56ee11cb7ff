"""Find dropout, and updates of running statistics, in an evaluation step."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.devices import RandomState
from lightning_guard.compat.dispatch import argument_defaults, ops_named, tensors_in
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.observe.call_listener import Watcher


class EvaluationCalls(Watcher):
    """Calls with gradients on belong to some training that the step does, such as an inner loop.

    Attributes:
        dropout: The calls that apply dropout, by their own account, and have drawn.
        is_repeated: The first of them has been given the same values more than once.
        readers: By the `id` of a running statistic, the call that was handed it.
    """

    def __init__(self, root: nn.Module, device: torch.device, statistics: list[Tensor]) -> None:
        super().__init__(root)
        self.dropout: list[Site] = []
        self.is_repeated = False
        self._first_input: Tensor | None = None
        self.readers: dict[int, Site] = {}
        self._device, self._statistics = device, set(map(id, statistics))

    def before(self, call: FunctionCall) -> RandomState | None:
        if torch.is_grad_enabled():
            return None
        for tensor in tensors_in([*call.args, *call.kwargs.values()]):
            if id(tensor) in self._statistics and not call.is_attribute:
                self.readers[id(tensor)] = self.site(call.name)
        function = call.function if inspect.isfunction(call.function) else None
        is_candidate = _mentions_dropout(call.name, function)
        return RandomState.capture(self._device, only_torch=True) if is_candidate else None

    def after(self, call: FunctionCall, noted: RandomState, result: Any) -> None:
        if has_drawn_since(noted):
            self.dropout.append(site := self.site(call.name))
            if site == self.dropout[0] and not self.is_repeated and call.args:
                self._compare(call.args[0])

    def _compare(self, given: Any) -> None:
        """Monte Carlo dropout makes several passes, in a loop or over copies of the batch."""
        if type(given) is not Tensor or not given.ndim or given.is_nested:
            return
        if self._first_input is None:
            self._first_input = given.clone()
            counts = given.flatten(1).unique(dim=0, return_counts=True)[1] if given.ndim > 1 else []
            self.is_repeated = len(counts) > 1 and bool(min(counts) == max(counts) > 1)
        else:
            self.is_repeated = self._first_input.equal(given)


def has_drawn_since(state: RandomState) -> bool:
    """Say whether torch's streams have moved on."""
    now = RandomState.capture(state.device, only_torch=True)
    pairs = (state.host, now.host), (state.on_device, now.on_device)
    return any(a is not None and b is not None and not a.equal(b) for a, b in pairs)


@cache
def _mentions_dropout(name: str, function: Any) -> bool:
    arguments = [argument for op in ops_named(name) for argument in argument_defaults(op)]
    with suppress(ValueError):  # a builtin may have no signature, and then its op tells
        arguments += inspect.signature(function).parameters if function else ()
    return any("dropout" in each for each in (name, *arguments))
