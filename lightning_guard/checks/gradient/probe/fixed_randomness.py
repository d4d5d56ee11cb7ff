"""Replace a step's random draws with constants, so that a batch and its parts see the same ones.

Reseeding is not enough: a sample's dropout mask depends on its place in the batch.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    all_arguments,
    argument_defaults,
    call_with,
    has_tag,
    is_a_draw,
    op_name,
)

QUANTILES = (0.6, 0.04, 0.96)
"""Where in its distribution every draw lands. The later ones are for masks that came out empty."""

Arguments = dict[str, Any]

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


class EndlessDraws(Exception):
    """The step uses rejection sampling, which never ends when every draw is the same."""


def _between(low: float | None, high: float | None, quantile: float) -> float:
    low = low or 0
    return low + quantile * ((1 if high is None else high) - low)


def _categories(arguments: Arguments, quantile: float) -> Tensor:
    weights, count = arguments["self"], arguments["num_samples"]
    if count > 1 and not arguments["replacement"]:
        return weights.topk(count).indices
    cumulative = weights.float().cumsum(-1)
    return (cumulative < quantile * cumulative[..., -1:]).sum(-1, keepdim=True)


def _coin(arguments: Arguments, quantile: float) -> Any:
    chance: Any = arguments.get("p", arguments["self"])
    return chance > quantile


def _mask(arguments: Arguments, quantile: float) -> Any:
    """Dropout divides its mask by `p`, so `p` itself switches it off."""
    return arguments["p"] if arguments["self"].is_floating_point() else _coin(arguments, quantile)


_CONSTANTS: dict[str, Callable[[Arguments, float], Any]] = {
    "bernoulli": _coin,
    "bernoulli_": _mask,
    "binomial": lambda a, q: (a["count"] * a["prob"]).round(),
    "cauchy_": lambda a, q: a["median"] + a["sigma"] * math.tan(math.pi * (q - 0.5)),
    "exponential_": lambda a, q: -math.log1p(-q) / a["lambd"],
    "geometric_": lambda a, q: 1,
    "log_normal_": lambda a, q: math.exp(a["mean"] + a["std"] * NormalDist().inv_cdf(q)),
    "multinomial": _categories,
    "normal": lambda a, q: a["mean"] + a["std"] * NormalDist().inv_cdf(q),
    "poisson": lambda a, q: a["self"].round(),
    "rand": lambda a, q: q,
    "randint": lambda a, q: math.floor(_between(a.get("low"), a["high"], q)),
    "randn": lambda a, q: NormalDist().inv_cdf(q),
    "random_": lambda a, q: math.floor(_between(a.get("from"), a.get("to"), q)),
    "randperm": lambda a, q: torch.arange(a["n"]),
    "uniform_": lambda a, q: _between(a["from"], a["to"], q),
    "_sample_dirichlet": lambda a, q: a["self"] / a["self"].sum(-1, keepdim=True),
    "_standard_gamma": lambda a, q: a["self"],
}
_CONSTANTS["normal_"] = _CONSTANTS["normal"]
_CONSTANTS |= {f"{name}_like": _CONSTANTS[name] for name in ("rand", "randn", "randint")}


@cache
def _silencing_arguments(op: Op) -> Arguments:
    """Return the arguments that switch off the noise inside a fused kernel or its derivative."""
    name, names = op_name(op), argument_defaults(op)
    if name == "native_dropout":
        return {"train": False}
    if name == "native_dropout_backward":
        return {"scale": 1.0}
    if name.startswith("rrelu_with_noise"):
        return {"training": False}
    return {rate: 0.0 for rate in ("dropout_p", "dropout") if rate in names}  # attention, RNNs


@cache
def _may_draw(op: Op) -> bool:
    return has_tag(op, "nondeterministic_seeded")


def draws_noise(op: Op, args: Sequence[Any], kwargs: Arguments) -> bool:
    # Extensions seldom tag their ops, but they call the rate what torch calls it.
    if not (
        _may_draw(op) or is_a_draw(op) or (op.namespace != "aten" and _silencing_arguments(op))
    ):
        return False
    switches, arguments = _silencing_arguments(op), all_arguments(op, args, kwargs)
    return not switches or any(arguments[name] != off for name, off in switches.items())


def switch_off_dropout(root: nn.Module) -> None:
    """Silence torch's own layers, inside a sandbox. That often spares the cost of a mode."""
    for layer in root.modules():
        if isinstance(layer, _DROPOUTS):
            vars(layer)["p"] = 0.0
        elif isinstance(layer, (nn.MultiheadAttention, nn.RNNBase)):
            vars(layer)["dropout"] = 0.0


class ConstantNoise(TorchDispatchMode):
    """Makes every draw from torch the same quantile of its distribution.

    Args:
        most_draws: After how many draws the step is taken to be in a rejection loop.
    """

    def __init__(self, quantile: float, most_draws: int) -> None:
        super().__init__()
        self._quantile = quantile
        self._draws_left = most_draws

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if switches := _silencing_arguments(op):
            return call_with(op, args, kwargs, **switches)
        if not _may_draw(op) or (name := op_name(op)) not in _CONSTANTS:
            return op(*args, **kwargs)
        self._draws_left -= 1
        if self._draws_left < 0:
            raise EndlessDraws("the step draws again until its noise changes")
        value = _CONSTANTS[name](all_arguments(op, args, kwargs), self._quantile)
        result = args[0] if name.endswith("_") else op(*args, **kwargs)
        return result.copy_(value) if isinstance(value, Tensor) else result.fill_(value)
