"""Follow a negative operand back to where it got its sign."""

from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fix.changes import LOGARITHMS
from lightning_guard.checks.anomaly.trace.origins import COPYING_OPS, Origin
from lightning_guard.engine.ops.graph import Trace, Value
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.tensors.norms import exact_values

_KEEPING_THE_SIGN = COPYING_OPS | {"mul", "div", "add", "sum", "mean", "cumsum", "where"}
_KEEPING_THE_SIGN |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum"}
_NEED_A_POSITIVE = (*LOGARITHMS, "sqrt", "rsqrt", "pow")
_WITHIN_ROUNDING = 16
"""A subtraction can lose this many units in the last place of its operands."""


class Sign(NamedTuple):
    """Where a negative operand got its sign: in a tensor that the step was given, or from an op."""

    place: str | None
    site: Site | None
    lowest: float


class _Range(NamedTuple):
    """A tensor's lowest value, and by how much rounding may move a difference of its values."""

    lowest: float = 0
    rounding: float = 0


def find_sign(rerun: Rerun[Observation], origin: Origin) -> Sign | None:
    """Return the source of the sign, if an op was given a negative number outside its domain."""
    fault, site = origin.op_fault, origin.site
    if not (fault and site and fault.cause == "domain" and (fault.value or 0) < 0):
        return None
    if site.backward or fault.refused_by or site.op not in _NEED_A_POSITIVE:
        return None
    with suppress(Exception, CannotRerun):
        rerun.run(mode=(trace := Trace(rerun.module, measure=_range_of)))
        return _sign_at(trace, site)
    return None


def _sign_at(trace: Trace, guilty: Site) -> Sign | None:
    signs: dict[int, Sign | None] = {}  # by the op's index; `None` stands for rounding
    for call in trace.calls:
        ranges = [value.measurement or _Range() for value in call.inputs]
        inherited = [
            Sign(value.place, None, own.lowest) if value.place else signs.get(_index(value))
            for value, own in zip(call.inputs, ranges, strict=True)
            if own.lowest < 0
        ]
        if call.site == guilty and any(inherited[:1]):
            return inherited[0]
        rounding = max((each.rounding for each in ranges), default=0)
        lowest = min(((value.measurement or _Range()).lowest for value in call.outputs), default=0)
        if inherited and (call.is_view or call.site.op in _KEEPING_THE_SIGN):
            signs[call.index] = next(filter(None, inherited), None)
        elif lowest < (-rounding if call.site.op in ("sub", "rsub") else 0):
            signs[call.index] = Sign(None, call.site, lowest)
    return None


def _index(value: Value) -> int:
    return value.call.index if value.call else -1


def _range_of(tensor: Tensor) -> _Range:
    values = exact_values(tensor)
    if not values.numel() or not values.dtype.is_signed or values.is_complex():
        return _Range()
    eps = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
    rounding = _WITHIN_ROUNDING * eps * float(values.abs().max())
    return _Range(float(values.nan_to_num(0).min()), rounding)
