"""Take the logarithm of a softmax, a sigmoid or an exponential from what went into it."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_guard.checks.anomaly.fix.changes import LOGARITHMS, Change, Changed, Kind
from lightning_guard.engine.ops.function_mode import FunctionCall

_SELECTIONS = frozenset(
    {"getitem", "gather", "index_select", "take_along_dim", "diagonal", "view", "reshape"}
    | {"flatten", "squeeze", "unsqueeze", "transpose", "permute", "contiguous", "float", "clone"}
)


class LogSpace:
    """Remembers which tensors have a logarithm that can be had without computing them."""

    def __init__(self) -> None:
        # The tensor is kept so that its `id` is not used again.
        self._known: dict[int, tuple[Tensor, Kind, Callable[[], Tensor]]] = {}
        self._logits: dict[int, Tensor] = {}

    def note(self, call: FunctionCall, result: Any) -> None:
        if not (isinstance(result, Tensor) and call.args) or call.is_in_place:
            return
        name, x = call.name, call.args[0]
        if name == "softmax":
            axis = call.argument(1, "dim")
            self._add(result, "log_softmax", lambda: x.log_softmax(axis, dtype=result.dtype))
        elif name == "sigmoid":
            self._logits[id(result)] = x
            self._add(result, "logsigmoid", lambda: F.logsigmoid(x))
        elif name == "exp":
            self._add(result, "exponent", lambda: x)
        elif name == "rsub" and id(x) in self._logits and _is_one(call.args[1]):
            self._add(result, "logsigmoid_of_negative", lambda: F.logsigmoid(-self._logits[id(x)]))
        elif name in _SELECTIONS and id(x) in self._known and result is not x:
            _, kind, logarithm = self._known[id(x)]
            self._add(result, kind, lambda: call.on(logarithm()))

    def logarithm(self, call: FunctionCall) -> Changed:
        if call.name not in LOGARITHMS or id(call.args[0]) not in self._known:
            return None
        _, kind, logarithm = self._known[id(call.args[0])]
        return Change(kind), logarithm() / LOGARITHMS[call.name]

    def _add(self, tensor: Tensor, kind: Kind, logarithm: Callable[[], Tensor]) -> None:
        self._known[id(tensor)] = tensor, kind, logarithm


def _is_one(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == 1
