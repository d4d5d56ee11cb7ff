"""Why one op turned its operands into NaN or Inf."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_guard.compat.devices import RandomState, widest_dtype
from lightning_guard.compat.dispatch import (
    Op,
    argument_defaults,
    has_tag,
    tensors_in,
    written_tensors,
)
from lightning_guard.engine.ops.source_location import Site, display_name
from lightning_guard.engine.rerun.budget import SHARE_FOR_COPIES, free_on
from lightning_guard.engine.tensors.describe import describe_tensor, spell, spell_dtype
from lightning_guard.engine.tensors.finite import (
    first_index,
    has_nan,
    is_finite,
    is_inexact,
    pieces,
)
from lightning_guard.engine.tensors.norms import exact_values

SOFTMAX_LIKE = frozenset(
    {"softmax", "log_softmax", "masked_softmax", "scaled_dot_product_attention"}
)
EXTREMES = frozenset({"max", "amax", "min", "amin", "logsumexp"})
_SPREADS = frozenset({"var", "std", "var_mean", "std_mean"})
_DIVISORS = {
    **dict.fromkeys(("div", "true_divide", "floor_divide", "remainder", "fmod"), "other"),
    **dict.fromkeys(("reciprocal", "rsqrt", "pow"), "self"),
    "addcdiv": "tensor2",
}
_PARTIAL_FUNCTIONS = (
    *("log", "xlog", "special_", "sqrt", "rsqrt", "acos", "asin", "atanh", "erfinv"),
    *("lgamma", "digamma", "polygamma", "mvlgamma", "igamma", "linalg_", "cholesky"),
    *("ctc_loss", "kl_div", "binary_cross_entropy", "nanmean", "nanmedian"),
)
# A linear layer runs as `addmm`, whose `self` is the bias.
_LINEAR_OPERANDS = {"self": "bias", "mat1": "input", "mat2": "weight.T"}
_WIDER = (torch.float32, torch.float64)
_MOST_REPEATED = 2**20


@dataclass
class Birth:
    """The call that has made a non-finite value, with its operands as they were before it ran."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tensor
    position: int
    """The place of `result` among the op's outputs."""
    bad: Tensor

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(zip(argument_defaults(self.op), self.args, strict=False)) | self.kwargs

    def value_at_fault(self, operand: Any) -> Any:
        """Return the element of an operand that gave the first bad element of a pointwise op."""
        if not isinstance(operand, Tensor):
            return operand
        return exact_values(operand).expand(self.bad.shape)[self.first_bad].item()

    @property
    def name(self) -> str:
        return display_name(self.op)

    @property
    def is_pointwise(self) -> bool:
        return has_tag(self.op, "pointwise")

    @cached_property
    def first_bad(self) -> tuple[int, ...]:
        return first_index(self.bad)

    def at_bad_elements(self) -> "Birth":
        """Return a pointwise call on some of the bad elements alone, which is cheap to repeat."""
        tensors = tensors_in([*self.args, *self.kwargs.values()])
        is_dense = all(t.layout == torch.strided and not t.is_nested for t in tensors)
        if self.bad.numel() <= _MOST_REPEATED or not (self.is_pointwise and is_dense):
            return self

        def taken(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.ndim:
                return value
            pairs = zip(pieces(value.expand(self.bad.shape)), pieces(self.bad), strict=True)
            found = (piece[bad] for piece, bad in pairs)
            return torch.cat(list(islice((each for each in found if len(each)), 2)))

        kwargs = {name: taken(value) for name, value in self.kwargs.items()}
        args, result, bad = tuple(map(taken, self.args)), taken(self.result), taken(self.bad)
        return replace(self, args=args, kwargs=kwargs, result=result, bad=bad)


@dataclass
class OpFault:
    """A cause, with the numbers behind it.

    Attributes:
        op: The op that ran, which inside a derivative is not the forward op.
        elements: For a pointwise op, how many went bad; `operands` are the first one's.
        wider: For an overflow, the narrowest dtype that holds the true value, if one does.
        value: The divisor or the first operand of that element; for a complex one, its size.
        refused_by: Who raised for a finite operand: the op, or the code after testing it.
    """

    cause: str
    result: str
    dtype: str
    op: str
    elements: int
    operands: dict[str, str]
    true_magnitude: float | None = None
    wider: str | None = None
    finite_on_repeat: bool = False
    value: float | None = None
    refused_by: Literal["op", "code"] | None = None


def outputs_of(result: Any, written: list[Tensor]) -> list[Tensor]:
    """Return the tensors that an op has returned, followed by the others that it overwrote."""
    return list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())


def classify(birth: Birth, site: Site) -> OpFault:
    """Say why an op made a non-finite value. Of several causes that fit, the first one wins."""
    values = exact_values(birth.result)
    # Code often masks the infinities that it expects, such as 0 ** -0.5, but seldom a NaN.
    if birth.is_pointwise and has_nan(values):
        nans = values.isnan().logical_and_(birth.bad)
        birth = replace(birth, bad=nans) if nans.any() else birth
    name, first = birth.name, spell(values[birth.first_bad].item())
    count = sum(int(piece.sum()) for piece in pieces(birth.bad)) if birth.is_pointwise else 1
    fault = OpFault("unknown", first, spell_dtype(values.dtype), name, count, _operands(birth))
    fault.value = _deciding_value(birth)
    birth = birth.at_bad_elements()
    inputs = [t for t in tensors_in([*birth.args, *birth.kwargs.values()]) if is_inexact(t)]
    from_finite = all(map(is_finite, inputs)) or (
        birth.is_pointwise and all(math.isfinite(abs(birth.value_at_fault(t))) for t in inputs)
    )
    # A smaller divisor has all but underflowed. In float16 that counts as an overflow.
    least_divisor = 0 if values.dtype is torch.float16 else torch.finfo(values.dtype).tiny
    if _has_too_few_elements(birth):
        fault.cause = "empty_reduction"
    elif name in _DIVISORS and fault.value and 0 < fault.value < least_divisor:
        fault.cause = "singular_gradient" if site.backward else "division_by_zero"
    elif from_finite and (true := _true_magnitude(birth)) is not None:
        fault.true_magnitude = true
        if true > torch.finfo(values.dtype).max or _fails_again(birth):
            fault.cause, fault.wider = "overflow", _narrowest_wider(birth, true)
        else:
            fault.finite_on_repeat = True
    elif from_finite and _outgrows_every_dtype(birth, inputs):
        fault.cause = "overflow"
    elif site.backward:
        fault.cause = "singular_gradient"
    elif _divides_by_zero(birth):
        fault.cause = "division_by_zero"
    elif not from_finite or name.startswith(("pow", *_PARTIAL_FUNCTIONS)):
        fault.cause = "domain"
    return fault


def _operands(birth: Birth) -> dict[str, str]:
    operands = {}
    is_linear = birth.name == "linear" and "mat1" in birth.arguments
    familiar = _LINEAR_OPERANDS if is_linear else {"self": "input"}
    for name, value in birth.arguments.items():
        name = familiar.get(name, name)
        if birth.is_pointwise and isinstance(value, (Tensor, float, int)):
            operands[name] = spell(birth.value_at_fault(value))
        elif isinstance(value, Tensor):
            operands[name] = describe_tensor(value)
    return operands


def _deciding_value(birth: Birth) -> float | None:
    operand = birth.arguments.get(_DIVISORS.get(birth.name, "self"))
    if not (birth.is_pointwise and isinstance(operand, Tensor)):
        return None
    value = birth.value_at_fault(operand)
    return abs(value) if isinstance(value, complex) else float(value)


def _has_too_few_elements(birth: Birth) -> bool:
    name, arguments = birth.name, birth.arguments
    first = next(iter(arguments.values()), None)
    if not isinstance(first, Tensor):
        return False
    if first.numel() == 0:
        return True
    if name in EXTREMES and not birth.is_pointwise:
        return not is_finite(first)
    if name in SOFTMAX_LIKE:
        scores = (t for t in tensors_in(list(arguments.values())) if is_inexact(t) and t.ndim)
        return any(bool((t == -math.inf).all(arguments.get("dim", -1)).any()) for t in scores)
    if name in _SPREADS:
        correction = arguments.get("correction")
        return first.numel() // birth.result.numel() <= (1 if correction is None else correction)
    if name.startswith("nll_loss") and "backward" not in name:
        target, weight = arguments["target"], arguments.get("weight")
        counted = target[target != arguments.get("ignore_index", -100)]
        return counted.numel() == 0 or (weight is not None and not weight[counted].any())
    # A hand-written softmax subtracts the row's maximum, which is -inf if all of it is masked.
    return name == "sub" and all(birth.value_at_fault(t) == -math.inf for t in birth.args[:2])


def _divides_by_zero(birth: Birth) -> bool:
    name, arguments = birth.name, birth.arguments
    if name in _DIVISORS and birth.is_pointwise:
        return birth.value_at_fault(arguments.get(_DIVISORS[name])) == 0
    return name.startswith("weight_norm") or (name.endswith("_norm") and arguments.get("eps") == 0)


def _outgrows_every_dtype(birth: Birth, inputs: list[Tensor]) -> bool:
    """Say whether an op that is defined here gave Inf, or had operands whose squares overflow."""
    if birth.name.startswith(_PARTIAL_FUNCTIONS) or _divides_by_zero(birth):
        return False
    if exact_values(birth.result)[birth.bad].isinf().any():
        return True
    limit = math.sqrt(torch.finfo(birth.result.dtype).max)
    peaks = (exact_values(each).abs().max() for each in inputs if each.numel())
    return birth.name != "pow" and any(peak > limit for peak in peaks)


def _true_magnitude(birth: Birth) -> float | None:
    """Return the size of the bad elements in the widest dtype, if they are finite there."""
    for device in dict.fromkeys((torch.device("cpu"), birth.result.device)):
        values = _repeated(birth, device, widest_dtype(device))
        if values is not None:
            return float(values.abs().max()) if values.isfinite().all() else None
    return None


def _fails_again(birth: Birth) -> bool:
    """Say whether the op also fails on the CPU. If it does not, its kernel is at fault."""
    values = _repeated(birth, torch.device("cpu"), None)
    return values is None or not values.isfinite().all()


def _narrowest_wider(birth: Birth, magnitude: float) -> str | None:
    largest = torch.finfo(birth.result.dtype).max
    for dtype in _WIDER:
        # float32 has about the range of bfloat16, so it rescues nothing there.
        if torch.finfo(dtype).max > max(2 * largest, magnitude):
            values = _repeated(birth, torch.device("cpu"), dtype)
            if values is None or values.isfinite().all():
                return spell_dtype(dtype)
    return None


def _repeated(birth: Birth, device: torch.device, dtype: torch.dtype | None) -> Tensor | None:
    """Run the op again on copies. Return the elements that were bad, or `None` if it cannot run."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.to(device, copy=True)
            if dtype and is_inexact(value):
                return value.to(dtype.to_complex() if value.is_complex() else dtype)
            return value
        if isinstance(value, (list, tuple)):
            return [convert(item) for item in value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return dtype or value
        if isinstance(value, torch.Generator):
            return None
        return device if isinstance(value, torch.device) else value

    if birth.op.namespace not in ("aten", "higher_order"):
        return None  # an extension may take CPU tensors, or wider ones, without looking
    operands = tensors_in([*birth.args, *birth.kwargs.values(), birth.result])
    width = (dtype or birth.result.dtype).itemsize
    if sum(exact_values(t).numel() for t in operands) * width > SHARE_FOR_COPIES * free_on(device):
        return None
    random_state = RandomState.capture(birth.result.device)
    try:
        kwargs = {name: convert(value) for name, value in birth.kwargs.items()}
        args = tuple(map(convert, birth.args))
        outputs = outputs_of(birth.op(*args, **kwargs), written_tensors(birth.op, args, kwargs))
        return exact_values(outputs[birth.position]).cpu()[birth.bad.cpu()]
    except (RuntimeError, IndexError, TypeError, ValueError):  # no such kernel
        return None
    finally:
        random_state.restore()
