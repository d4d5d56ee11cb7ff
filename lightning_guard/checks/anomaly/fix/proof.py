"""Rerun a step with a change made, to see whether it cures the fault."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.checks.anomaly.explain.located import Fix, Located
from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fix.changes import CHANGES, LOGARITHMS, Change, functions_behind
from lightning_guard.checks.anomaly.fix.log_space import LogSpace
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


def try_fixes(rerun: Rerun[Observation], found: Located, usual_loss: float | None) -> None:
    """Note the first change that cures a fault of an op, or else the first that was tried."""
    op_fault, site = found.origin.op_fault, found.origin.site
    if not (op_fault and site and site.file):
        return
    wider = _wider_dtype(rerun, op_fault)
    fits = op_fault.cause != "overflow" or site.op in _BOUNDED_BY_A_CLAMP
    edits: list[_Edit] = [_AtLine(site)] if fits and functions_behind(site.op) else []
    if edits and site.op in LOGARITHMS:  # what fed it may hold a true 0, as after a mask
        edits.insert(0, _AtLine(site, LogSpace()))
    if site.op == "exp" and not site.backward:
        edits.insert(0, _InLogSpace())
    if wider is torch.float32 and op_fault.cause == "overflow":
        edits.insert(0, _InWiderDtype(wider, site))

    most = _HUGE_AT_THE_START if usual_loss is None else _FAR_ABOVE_USUAL * max(abs(usual_loss), 1)
    in_wider = None
    has_vanished = op_fault.value is not None and abs(op_fault.value) < _VANISHED
    # A derivative that meets an exact 0 in float32 has nearly always met a true one.
    is_true_zero = site.derivative and op_fault.value == 0 and wider is torch.float64
    if wider and has_vanished and not is_true_zero:
        in_wider = _try(rerun, _InWiderDtype(wider), most)
    elif wider is torch.float32:
        edits.append(_InWiderDtype(wider))

    tried: list[Fix | None] = []
    for edit in edits:
        tried.append(fix := _try(rerun, edit, most))
        if fix and fix.is_verified:
            break
    fixes = list(filter(None, [*tried, in_wider]))
    found.fix = next((fix for fix in fixes if fix.is_verified), next(filter(None, tried), None))
    found.underflow = str(in_wider.changes[0].setting) if in_wider and in_wider.is_finite else None


def _wider_dtype(rerun: Rerun[Observation], fault: OpFault) -> torch.dtype | None:
    if rerun.unknown_kernel or fault.dtype in ("float64", "complex128"):
        return None  # a kernel that takes raw pointers would misread wider tensors
    if fault.dtype in _HALVES:
        return torch.float32
    return torch.float64 if widest_dtype(rerun.record.device) is torch.float64 else None


def _try(rerun: Rerun[Observation], edit: "_Edit", largest_loss: float) -> Fix | None:
    """Return `None` if the edit does not fit the code. That says nothing about the fault."""
    factor = rerun.options.loss_factor
    rerun.options.loss_factor = min(factor, 1)  # a GradScaler would find a scale for the new code
    try:
        with suppress(Exception, CannotRerun):
            seen = rerun.run(mode=edit)
            is_sound = not seen.sinks and edit.are_gradients_finite
            # In a wider dtype it is the true loss, which may well be large.
            most = _HUGE_AT_ANY_WIDTH if isinstance(edit, _InWiderDtype) else largest_loss
            is_huge = any(abs(loss) > most for loss in seen.losses)
            return Fix(list(edit.changes), is_sound, seen.losses, is_huge) if edit.changes else None
        return None
    finally:
        rerun.options.loss_factor = factor


class _Edit(FunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes: dict[Change, None] = {}
        self.are_gradients_finite = True


class _AtLine(_Edit):
    """Changes every call of the guilty function on the guilty line, as an edit would."""

    def __init__(self, site: Site, log_space: LogSpace | None = None) -> None:
        super().__init__()
        self._line, self._names = (site.file, site.line), functions_behind(site.op)
        self._log_space = log_space

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._log_space = self._log_space and LogSpace()  # lets the step's tensors go

    def on_call(self, call: FunctionCall) -> Any:
        if call.name in self._names and call.args and calling_line() == self._line:
            exact = self._log_space and self._log_space.logarithm(call)
            first, *others = call.args
            on_copy = call._replace(args=(first.clone(), *others)) if call.is_in_place else call
            if changed := exact or CHANGES[call.name](on_copy):
                self.changes[changed[0]] = None
                return first.copy_(changed[1]) if call.is_in_place else changed[1]
        result = call.run()
        if self._log_space:
            self._log_space.note(call, result)
        return result


class _InLogSpace(_Edit):
    """Takes every logarithm that it can without the exponential that comes before it."""

    def __init__(self) -> None:
        super().__init__()
        self._log_space = LogSpace()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._log_space = LogSpace()

    def on_call(self, call: FunctionCall) -> Any:
        if call.args and not call.is_in_place and (changed := self._log_space.logarithm(call)):
            self.changes[changed[0]] = None
            return changed[1]
        self._log_space.note(call, result := call.run())
        return result


class _InWiderDtype(_Edit):
    """Computes in a wider dtype: everything, or everything from a site on."""

    def __init__(self, dtype: torch.dtype, start: Site | None = None) -> None:
        super().__init__()
        self._dtype, self._start = dtype, start and (start.file, start.line)
        self._change = Change("wider_from_here" if start else "wider", spell_dtype(dtype))
        self._weights: dict[Tensor, Tensor] = {}

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        gradients = [each.grad for each in self._weights.values() if each.grad is not None]
        self.are_gradients_finite, self._weights = all(map(is_finite, gradients)), {}

    def on_call(self, call: FunctionCall) -> Any:
        if not self.changes and self._start and calling_line() != self._start:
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
        if isinstance(value, nn.Parameter) and value.itemsize == 2 and not self._start:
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
