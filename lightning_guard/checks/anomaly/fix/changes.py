"""The edits that hints suggest, made to one call of a torch function.

Each takes the call and returns the edit in words with the new result, or `None` if it does not fit.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_guard.engine.ops.function_mode import FunctionCall

Changed = tuple[str, Any] | None
_SAFE_MEAN = "sum / max(count, 1) here"


def _tiny(tensor: Tensor) -> float:
    """Return an epsilon whose reciprocal, which derivatives need, still fits the dtype."""
    return 1e-4 if tensor.dtype == torch.float16 else 1e-8


def _margin(tensor: Tensor) -> float:
    """Return an epsilon that is not lost when it is added to 1."""
    return max(1e-6, 10.0 ** math.ceil(math.log10(torch.finfo(tensor.dtype).eps)))


def _floor(call: FunctionCall, edge: float = 0, position: int = 0) -> Changed:
    x = call.args[position]
    low = edge + (_margin(x) if edge else _tiny(x))
    if x.is_complex():
        return _away_from_zero(call)
    return f"x.clamp_min({low:g}) here", call.on(x.clamp_min(low), position)


def _power(call: FunctionCall) -> Changed:
    exponent = call.argument(1, "exponent")
    is_harmless = isinstance(exponent, (int, float)) and exponent >= 0 and exponent % 1 == 0
    return None if is_harmless else _floor(call)


def _between(call: FunctionCall, low: float = -1) -> Changed:
    x, margin = call.args[0], _margin(call.args[0])
    return f"x clamped to a size of {1 - margin:g} here", call.on(x.clamp(low + margin, 1 - margin))


def _ceiling(call: FunctionCall) -> Changed:
    x = call.args[0]
    high = 10 if x.dtype == torch.float16 else 20  # the result can still be squared and summed
    return f"x.clamp_max({high}) here", call.on(x.clamp_max(high))


def _divisor(call: FunctionCall, position: int = 1) -> Changed:
    divisor = call.args[position]
    if not isinstance(divisor, Tensor):
        return None
    is_whole = not divisor.is_floating_point() or bool((divisor == divisor.abs().round()).all())
    is_count = is_whole and (divisor.dim() == 0 or not divisor.requires_grad)
    low = 1.0 if is_count else _tiny(divisor)
    if is_whole or not (divisor < 0).any():
        return f"divisor.clamp_min({low:g}) here", call.on(divisor.clamp_min(low), position)
    nonzero = divisor.where(divisor.abs() > low, low)
    return f"{low:g} in place of a smaller divisor here", call.on(nonzero, position)


def _mean(call: FunctionCall) -> Changed:
    return None if call.args[0].numel() else (_SAFE_MEAN, torch.sum(*call.args, **call.kwargs))


def _mean_of_targets(call: FunctionCall) -> Changed:
    if call.kwargs.get("reduction") != "mean" or not call.run().isnan():
        return None
    return _SAFE_MEAN, call.with_options(reduction="sum")


def _divergence_of_targets(call: FunctionCall) -> Changed:
    return _floor(call, position=1) if call.args[0].numel() else _mean_of_targets(call)


def _masked(call: FunctionCall) -> Changed:
    """Select with a mask, in place of multiplying by it."""
    first, second = call.args[:2]
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    values, mask = (first, second) if first.isinf().any() else (second, first)
    return "torch.where in place of the product here", values.where(mask != 0, 0) * mask


def _spread(call: FunctionCall) -> Changed:
    variance = torch.var(*call.args, **call.kwargs)
    if variance.isnan().any():
        options = {k: v for k, v in call.kwargs.items() if k not in ("unbiased", "correction")}
        return "correction=0 here", call.function(*call.args, **options, correction=0)
    if call.name == "var":
        return None
    return f"(x.var() + {_tiny(variance):g}).sqrt() here", (variance + _tiny(variance)).sqrt()


def _away_from_zero(call: FunctionCall) -> Changed:
    x, margin = call.args[0], _margin(call.args[0])
    return f"{margin:g} in place of a smaller x here", call.on(x.where(x.abs() > margin, margin))


def _eps(call: FunctionCall) -> Changed:
    return "eps=0.0001 here", call.with_options(eps=1e-4)


def _finite_mask(call: FunctionCall) -> Changed:
    scores = call.args[0].clamp_min(torch.finfo(call.args[0].dtype).min)
    return "torch.finfo(dtype).min in place of -inf here", call.on(scores)


def _zero_infinity(call: FunctionCall) -> Changed:
    return "zero_infinity=True here", call.with_options(zero_infinity=True)


def _diagonal(call: FunctionCall) -> Changed:
    """Add distinct entries, since the derivative of eigenvectors divides by eigenvalues' gaps."""
    matrix, share = call.args[0], 1e-4
    steps = torch.linspace(1, 2, min(matrix.shape[-2:]), device=matrix.device)
    size = matrix.detach().abs().amax((-2, -1)).clamp_min(share)
    diagonal = matrix.diagonal(0, -2, -1) + share * size[..., None] * steps
    change = f"{share:g} of the matrix's size added to its diagonal here"
    return change, call.on(matrix.diagonal_scatter(diagonal, 0, -2, -1))


LOGARITHMS = {"log": 1.0, "log2": math.log(2), "log10": math.log(10)}
_FACTORISATIONS = ("cholesky", "eigh", "eig", "svd", "inv", "inverse", "solve", "slogdet", "logdet")
_LOSSES = (
    *("cross_entropy", "nll_loss", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
_DIVISIONS = ("div", "divide", "true_divide", "truediv")

CHANGES: dict[str, Callable[[FunctionCall], Changed]] = {
    **dict.fromkeys((*LOGARITHMS, "sqrt", "rsqrt", "lgamma", "digamma"), _floor),
    "log1p": partial(_floor, edge=-1),
    "acosh": partial(_floor, edge=1),
    "pow": _power,
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), _between),
    "logit": partial(_between, low=0),
    **dict.fromkeys(("exp", "expm1", "exp2"), _ceiling),
    **dict.fromkeys(_DIVISIONS, _divisor),
    **dict.fromkeys(("reciprocal", "rdiv", "rtruediv"), partial(_divisor, position=0)),
    "mean": _mean,
    **dict.fromkeys(_LOSSES, _mean_of_targets),
    "kl_div": _divergence_of_targets,
    "xlogy": partial(_floor, position=1),
    "mul": _masked,
    **dict.fromkeys(("var", "std"), _spread),
    **dict.fromkeys(("angle", "atan2", "hypot"), _away_from_zero),
    **dict.fromkeys(("normalize", "layer_norm", "group_norm", "batch_norm"), _eps),
    **dict.fromkeys(("softmax", "log_softmax", "logsumexp"), _finite_mask),
    "ctc_loss": _zero_infinity,
    **dict.fromkeys(_FACTORISATIONS, _diagonal),
}
"""By the name of the function."""

_FUNCTIONS_OF_OPS = {
    "div": (*_DIVISIONS, "normalize"),
    "reciprocal": ("reciprocal", "rdiv", "rtruediv"),
    **dict.fromkeys(("nll_loss", "nll_loss2d"), ("cross_entropy", "nll_loss")),
    "mean": ("mean", *_LOSSES),
    "xlogy": ("xlogy", "kl_div"),
    "inv": ("inv", "inverse"),
    "slogdet": ("slogdet", "logdet"),
}


def functions_behind(op: str) -> list[str]:
    """Return the functions in `CHANGES` that run an op.

    >>> functions_behind("linalg_inv_ex")
    ['inv', 'inverse']
    """
    op = op.removeprefix("linalg_").removesuffix("_ex")
    return [name for name in _FUNCTIONS_OF_OPS.get(op, (op,)) if name in CHANGES]
