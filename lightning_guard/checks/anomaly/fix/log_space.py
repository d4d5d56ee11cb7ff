"""Take the logarithm of a softmax, a sigmoid or an exponential from what went into it."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, as_tensor

from lightning_guard.checks.anomaly.fix.changes import LOGARITHMS, Changed
from lightning_guard.engine.ops.function_mode import FunctionCall

_SELECTIONS = (
    *("getitem", "gather", "index_select", "take_along_dim", "diagonal", "diag", "view", "reshape"),
    *("flatten", "squeeze", "unsqueeze", "transpose", "permute", "contiguous", "float", "clone"),
)
_LOG_SOFTMAX = "log_softmax(logits) here"
_LOGSIGMOID, _LOGSIGMOID_OF_NEGATIVE = "logsigmoid(logits) here", "logsigmoid(-logits) here"
_EXPONENT = "the exponent in place of log(exp(x)) here"
_SOFTPLUS = "softplus(x) in place of log(1 + exp(x))"
_LOGSUMEXP = "logsumexp in place of the log of a sum of exponentials"
_ROUNDS = "Stay in log space: the {} rounds to 0, although its logarithm is an ordinary number."
HINTS = {
    _LOG_SOFTMAX: _ROUNDS.format("softmax"),
    _LOGSIGMOID: _ROUNDS.format("sigmoid"),
    _LOGSIGMOID_OF_NEGATIVE: _ROUNDS.format("value of 1 - sigmoid"),
    **dict.fromkeys(
        (_EXPONENT, _SOFTPLUS, _LOGSUMEXP),
        "Stay in log space: the exponential is out of range, although its logarithm is ordinary.",
    ),
}
"""For each change, the advice that replaces the op's usual hint."""


class LogSpace:
    """Remembers which tensors have a logarithm that can be had without computing them."""

    def __init__(self) -> None:
        # The tensor is kept so that its `id` is not used again.
        self._known: dict[int, tuple[Tensor, str, Callable[[], Tensor]]] = {}
        self._logits: dict[int, Tensor] = {}

    def note(self, call: FunctionCall, result: Any) -> None:
        if not (isinstance(result, Tensor) and call.args) or call.is_in_place:
            return
        name, x = call.name, call.args[0]
        if name == "softmax":
            axis = call.argument(1, "dim")
            self._add(result, _LOG_SOFTMAX, lambda: x.log_softmax(axis, dtype=result.dtype))
        elif name == "sigmoid":
            self._logits[id(result)] = x
            self._add(result, _LOGSIGMOID, lambda: F.logsigmoid(x))
        elif name == "exp":
            self._add(result, _EXPONENT, lambda: x)
        elif name == "rsub" and id(x) in self._logits and _is_one(call.args[1]):
            self._add(result, _LOGSIGMOID_OF_NEGATIVE, lambda: F.logsigmoid(-self._logits[id(x)]))
        elif name in ("add", "radd") and _is_one(call.args[1]) and id(x) in self._known:
            self._add(result, _SOFTPLUS, lambda: F.softplus(self._log(x)))
        elif name == "sum" and id(x) in self._known and call.argument(1, "dim") is not None:
            axis, keep = call.argument(1, "dim"), bool(call.argument(2, "keepdim"))
            self._add(result, _LOGSUMEXP, lambda: self._log(x).logsumexp(axis, keep))
        elif name in ("mul", "div") and (change := self._change_of_any(call.args)):
            sign, other = 1 if name == "mul" else -1, call.args[1]
            self._add(result, change, lambda: self._log(x) + sign * self._log(other))
        elif name in _SELECTIONS and id(x) in self._known and result is not x:
            self._add(result, self._known[id(x)][1], lambda: call.on(self._log(x)))

    def logarithm(self, call: FunctionCall) -> Changed:
        if id(x := call.args[0]) not in self._known:
            return None
        if call.name == "log1p":
            return _SOFTPLUS, F.softplus(self._log(x))
        base = LOGARITHMS.get(call.name)
        return (self._known[id(x)][1], self._log(x) / base) if base else None

    def _log(self, value: Any) -> Tensor:
        return self._known[id(value)][2]() if id(value) in self._known else as_tensor(value).log()

    def _change_of_any(self, values: tuple[Any, ...]) -> str | None:
        changes = [self._known[id(value)][1] for value in values if id(value) in self._known]
        return _LOGSUMEXP if _LOGSUMEXP in changes else next(iter(changes), None)

    def _add(self, tensor: Tensor, change: str, logarithm: Callable[[], Tensor]) -> None:
        self._known[id(tensor)] = tensor, change, logarithm


def _is_one(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == 1
