"""Take the logarithm of a softmax, a sigmoid or an exponential from what went into it."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, as_tensor

from lightning_guard.checks.anomaly.fix.changes import LOGARITHMS, Change, Changed, Kind
from lightning_guard.engine.ops.function_mode import FunctionCall

_SELECTIONS = frozenset(
    {"getitem", "gather", "index_select", "take_along_dim", "diagonal", "view", "reshape"}
    | {
        "flatten",
        "squeeze",
        "unsqueeze",
        "transpose",
        "permute",
        "contiguous",
        "float",
        "clone",
        "diag",
    }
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
        elif name in ("add", "radd") and _is_one(call.args[1]) and id(x) in self._known:
            self._add(result, "softplus", lambda: F.softplus(self._log(x)))
        elif name == "sum" and id(x) in self._known and call.argument(1, "dim") is not None:
            axis, keep = call.argument(1, "dim"), bool(call.argument(2, "keepdim"))
            self._add(result, "logsumexp", lambda: self._log(x).logsumexp(axis, keep))
        elif name in ("mul", "div") and (kind := self._kind_of_any(call.args)):
            sign, other = 1 if name == "mul" else -1, call.args[1]
            self._add(result, kind, lambda: self._log(x) + sign * self._log(other))
        elif name in _SELECTIONS and id(x) in self._known and result is not x:
            self._add(result, self._known[id(x)][1], lambda: call.on(self._log(x)))

    def logarithm(self, call: FunctionCall) -> Changed:
        if id(x := call.args[0]) not in self._known:
            return None
        if call.name == "log1p":
            return Change("softplus"), F.softplus(self._log(x))
        base = LOGARITHMS.get(call.name)
        return (Change(self._known[id(x)][1]), self._log(x) / base) if base else None

    def _log(self, value: Any) -> Tensor:
        return self._known[id(value)][2]() if id(value) in self._known else as_tensor(value).log()

    def _kind_of_any(self, values: tuple[Any, ...]) -> Kind | None:
        kinds = [self._known[id(value)][1] for value in values if id(value) in self._known]
        return "logsumexp" if "logsumexp" in kinds else next(iter(kinds), None)

    def _add(self, tensor: Tensor, kind: Kind, logarithm: Callable[[], Tensor]) -> None:
        self._known[id(tensor)] = tensor, kind, logarithm


def _is_one(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == 1
