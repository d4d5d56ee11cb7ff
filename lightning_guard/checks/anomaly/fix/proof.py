"""Rerun a step with a change made, to see whether it cures the fault."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fix.changes import CHANGES, LOGARITHMS, functions_behind
from lightning_guard.checks.anomaly.fix.log_space import LogSpace
from lightning_guard.checks.anomaly.trace.origins import Origin
from lightning_guard.compat.devices import widest_dtype
from lightning_guard.engine.ops.function_mode import FunctionCall, FunctionMode
from lightning_guard.engine.ops.source_location import Site, calling_line
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.tensors.describe import spell_dtype
from lightning_guard.engine.tensors.finite import is_finite

_HALVES = ("float16", "bfloat16", "complex32")
_CASTS = ("to", "half", "bfloat16", "float", "type", "type_as")
_BOUNDED_BY_A_CLAMP = ("exp", "expm1", "exp2", "div", "reciprocal", "rsqrt")
_FAR_ABOVE_USUAL, _HUGE_AT_THE_START = 1e6, 1e10
"""A loss beyond so many times the usual one would ruin the weights as a NaN would."""
_HUGE_AT_ANY_WIDTH = 1e15
_VANISHED = 1e-30
"""An operand below this is 0, or within a few products of it."""


class Fix(NamedTuple):
    """A rerun with some changes made, and the losses that it gave.

    Attributes:
        is_finite: All of its results were finite. That is no cure if a loss `is_huge`.
    """

    changes: list[str]
    is_finite: bool
    losses: list[float]
    is_huge: bool

    @property
    def is_verified(self) -> bool:
        return self.is_finite and not self.is_huge

    def __str__(self) -> str:
        changes = " and ".join(change.removesuffix(" here") for change in self.changes)
        changes += " here" * self.changes[0].endswith(" here")
        losses = " and ".join(f"{loss:.3g}" for loss in self.losses)
        subject = "losses are" if len(self.losses) > 1 else "loss is"
        if not self.is_finite:
            return f"With {changes}, the step still fails, so that is not enough."
        if self.is_huge:
            return (
                f"With {changes}, this step's {subject} {losses}: finite, but far too large for "
                "that to be a fix. Look at the scale of the data, and at the learning rate."
            )
        if not self.losses:
            return f"With {changes}, this step's results are finite."
        return f"With {changes}, this step's {subject} {losses} and every gradient is finite."


def try_fixes(
    rerun: Rerun[Observation], origin: Origin, usual_loss: float | None
) -> tuple[Fix | None, str | None]:
    """Return the first change that cures the fault of an op, or else the first that was tried.

    If the op's operand has underflowed, also return the dtype in which the step is finite.
    """
    op_fault, site = origin.op_fault, origin.site
    if not (op_fault and site and site.file):
        return None, None
    wider = _wider_dtype(rerun, op_fault.dtype)
    fits = op_fault.cause != "overflow" or site.op in _BOUNDED_BY_A_CLAMP
    edits: list[_Edit] = [_ChangedCalls(site)] if fits and functions_behind(site.op) else []
    if edits and site.op in LOGARITHMS:  # what fed it may hold a true 0, as after a mask
        edits.insert(0, _ChangedCalls(site, LogSpace()))
    if site.op == "exp" and not site.backward:
        edits.insert(0, _ChangedCalls(None, LogSpace()))
    if wider is torch.float32 and op_fault.cause == "overflow":
        edits.insert(0, _InWiderDtype(wider, site))

    most = _HUGE_AT_THE_START if usual_loss is None else _FAR_ABOVE_USUAL * max(abs(usual_loss), 1)
    in_wider = underflow = None
    has_vanished = op_fault.value is not None and abs(op_fault.value) < _VANISHED
    # A derivative that meets an exact 0 in float32 has nearly always met a true one.
    is_true_zero = site.derivative and op_fault.value == 0 and wider is torch.float64
    if wider and has_vanished and not is_true_zero:
        in_wider = _try(rerun, _InWiderDtype(wider), most)
        underflow = spell_dtype(wider) if in_wider and in_wider.is_finite else None
    elif wider is torch.float32:
        edits.append(_InWiderDtype(wider))

    first = None
    for fix in filter(None, (_try(rerun, edit, most) for edit in edits)):
        if fix.is_verified:
            return fix, underflow
        first = first or fix
    return in_wider if in_wider and in_wider.is_verified else first, underflow


def _wider_dtype(rerun: Rerun[Observation], dtype: str) -> torch.dtype | None:
    if rerun.unknown_kernel or dtype in ("float64", "complex128"):
        return None  # a kernel that takes raw pointers would misread wider tensors
    if dtype in _HALVES:
        return torch.float32
    return torch.float64 if widest_dtype(rerun.record.device) is torch.float64 else None


def _try(rerun: Rerun[Observation], edit: "_Edit", largest_loss: float) -> Fix | None:
    """Return `None` if the edit does not fit the code. That says nothing about the fault."""
    factor = rerun.options.loss_factor
    rerun.options.loss_factor = min(factor, 1)  # a GradScaler would find a scale for the new code
    try:
        seen = rerun.run(mode=edit)
    except (Exception, CannotRerun):
        return None
    finally:
        rerun.options.loss_factor = factor
    is_sound = not seen.sinks and edit.are_gradients_finite
    # In a wider dtype it is the true loss, which may well be large.
    most = _HUGE_AT_ANY_WIDTH if isinstance(edit, _InWiderDtype) else largest_loss
    is_huge = any(abs(loss) > most for loss in seen.losses)
    return Fix(list(edit.changes), is_sound, seen.losses, is_huge) if edit.changes else None


class _Edit(FunctionMode):
    def __init__(self, site: Site | None) -> None:
        super().__init__()
        self.changes: dict[str, None] = {}
        self.are_gradients_finite = True
        self._line = site and (site.file, site.line)


class _ChangedCalls(_Edit):
    """Changes every call of the guilty function on the guilty line, as an edit would.

    Without a site, it takes every logarithm that it can in log space, and changes nothing else.
    """

    def __init__(self, site: Site | None, log_space: LogSpace | None = None) -> None:
        super().__init__(site)
        self._names, self._log_space = functions_behind(site.op) if site else [], log_space

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._log_space = self._log_space and LogSpace()  # lets the step's tensors go

    def on_call(self, call: FunctionCall) -> Any:
        is_guilty = call.name in self._names and calling_line() == self._line
        if call.args and (is_guilty or not (self._line or call.is_in_place)):
            first, *others = call.args
            changed = self._log_space and self._log_space.logarithm(call)
            if is_guilty and not changed:
                copy = call._replace(args=(first.clone(), *others)) if call.is_in_place else call
                changed = CHANGES[call.name](copy)
            if changed:
                self.changes[changed[0]] = None
                return first.copy_(changed[1]) if call.is_in_place else changed[1]
        result = call.run()
        if self._log_space:
            self._log_space.note(call, result)
        return result


class _InWiderDtype(_Edit):
    """Computes in a wider dtype: everything, or everything from a site on."""

    def __init__(self, dtype: torch.dtype, start: Site | None = None) -> None:
        super().__init__(start)
        self._dtype, name = dtype, spell_dtype(dtype)
        self._change = f"{name} from this line on" if start else f"the whole model in {name}"
        self._weights: dict[Tensor, Tensor] = {}

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        gradients = [each.grad for each in self._weights.values() if each.grad is not None]
        self.are_gradients_finite, self._weights = all(map(is_finite, gradients)), {}

    def on_call(self, call: FunctionCall) -> Any:
        if not self.changes and self._line and calling_line() != self._line:
            return call.run()
        self.changes[self._change] = None
        first = next(iter(call.args), None)
        # Attributes and draws stay as they are: a wider dtype draws other numbers.
        if call.is_attribute or call.name.endswith("_like"):
            return call.run()
        # A parameter whose `.data` changes its dtype loses DDP's hook for good.
        if (call.is_in_place or call.name == "set") and isinstance(first, Tensor):
            return call._replace(args=(first, *(_like(first, x) for x in call.args[1:]))).run()
        kwargs = {name: self._widened(value) for name, value in call.kwargs.items()}
        call = FunctionCall(call.function, self._widened(call.args), kwargs)
        with torch.autocast(getattr(first, "device", torch.device("cpu")).type, enabled=False):
            result = call.run()
        if call.name in _CASTS and _is_real(first) and _is_real(result):
            return call.args[0].to(result.device)
        return result

    def _widened(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widened, value))
        if isinstance(value, nn.Parameter) and value.itemsize == 2 and not self._line:
            if value not in self._weights:  # a leaf, or its gradient would be narrowed again
                wide = value.detach().to(self._dtype)
                self._weights[value] = wide.requires_grad_(value.requires_grad)
            return self._weights[value]
        if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
            return value.to(torch.promote_types(value.dtype, self._dtype))
        return value


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _like(target: Tensor, value: Any) -> Any:
    return value.to(target.dtype) if _is_real(value) and _is_real(target) else value
