"""Follow a negative operand back to where it got its sign."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import Fault, Located, Sign
from lightning_guard.checks.anomaly.fix.changes import LOGARITHMS
from lightning_guard.checks.anomaly.trace.sources import COPYING_OPS
from lightning_guard.compat.dispatch import is_collective, tensors_in
from lightning_guard.compat.tensors import storage_key
from lightning_guard.engine.ops.mode import OpCall, OpMode
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.tensors.norms import exact_values

_KEEPING_THE_SIGN = COPYING_OPS | {"mul", "div", "add", "sum", "mean", "cumsum", "where"}
_NEED_A_POSITIVE = (*LOGARITHMS, "sqrt", "rsqrt", "pow")
_WITHIN_ROUNDING = 16
"""So many units in the last place of its operands are what a subtraction can lose."""


def with_sign(rerun: Rerun[Observation], fault: Fault) -> Fault:
    """Add the source of the sign, if an op was given a negative number outside its domain."""
    detail, site = fault.detail, fault.site
    op_fault = detail.op_fault if isinstance(detail, Located) else None
    if not (isinstance(detail, Located) and op_fault and site and fault.cause == "domain"):
        return fault
    if (
        site.backward
        or op_fault.refused
        or not (op_fault.value or 0) < 0
        or site.op not in _NEED_A_POSITIVE
    ):
        return fault
    signs = _Signs(rerun.module, site)
    with suppress(Exception, CannotRerun):
        rerun.run(mode=signs)
    return replace(fault, detail=detail._replace(sign=signs.found))


class _Signs(OpMode):
    """Notes for each tensor with negative values where they come from; `None` is rounding."""

    def __init__(self, module: nn.Module, guilty: Site) -> None:
        super().__init__(module)
        self.found: Sign | None = None
        self._guilty = guilty
        self._signs: WeakKeyDictionary[Any, Sign | None] = WeakKeyDictionary()
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()

    def name(self, tensors: Mapping[str, Tensor]) -> None:
        self._names.update({storage_key(tensor): place for place, tensor in tensors.items()})

    def on_op(self, call: OpCall) -> Any:
        if call.site.backward or call.is_view or is_collective(call.op):
            return call.run()
        negative = [tensor for tensor in call.reads if _lowest(tensor) < 0]
        signs = [self._sign_of(tensor) for tensor in negative]
        if call.site == self._guilty and signs and not self.found:
            self.found = signs[0]
        largest = max((_largest(tensor) for tensor in call.reads), default=0)
        result = call.run()
        for output in tensors_in(result):
            if (lowest := _lowest(output)) >= 0:
                continue
            sign: Sign | None = Sign(None, call.site, lowest)
            if signs and call.site.op in _KEEPING_THE_SIGN:
                sign = next(filter(None, signs), None)
            elif output.is_floating_point() and call.site.op in ("sub", "rsub"):
                is_rounding = -lowest <= _WITHIN_ROUNDING * torch.finfo(output.dtype).eps * largest
                sign = None if is_rounding else sign
            self._signs[storage_key(output)] = sign
        return result

    def _sign_of(self, tensor: Tensor) -> Sign | None:
        key = storage_key(tensor)
        if key in self._signs or key not in self._names:
            return self._signs.get(key)
        return Sign(self._names[key], None, _lowest(tensor))


def _lowest(tensor: Tensor) -> float:
    values = exact_values(tensor)
    is_signed = values.numel() and values.dtype.is_signed and not values.is_complex()
    return float(values.nan_to_num(0).min()) if is_signed else 0


def _largest(tensor: Tensor) -> float:
    values = exact_values(tensor)
    return float(values.abs().max()) if values.numel() and values.is_floating_point() else 0
