"""Follow non-finite values through a rerun: each inherits its inputs' origin, or is born here."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.classify import (
    EXTREMES,
    SOFTMAX_LIKE,
    Birth,
    classify,
    is_pointwise,
)
from lightning_guard.checks.anomaly.trace.origins import (
    Kind,
    Origin,
    Taint,
    Trail,
    by_axis,
    found,
    is_mask_like,
    most_relevant,
    only_masks,
)
from lightning_guard.compat.dispatch import (
    Op,
    is_collective,
    only_reshapes,
    tensors_in,
    written_tensors,
)
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.ops.mode import OpCall, OpMode
from lightning_guard.engine.ops.source_location import Site, display_name
from lightning_guard.engine.tensors.describe import describe_tensor
from lightning_guard.engine.tensors.finite import (
    has_nan,
    is_finite,
    is_inexact,
    non_finite_mask,
    pieces,
)
from lightning_guard.engine.tensors.norms import exact_values

_NORMALISING = SOFTMAX_LIKE | {"sub"}  # a hand-written softmax subtracts the maximum


class Tracer(OpMode):
    """Tracks origins per storage, so that views and in-place edits need no rules of their own.

    Args:
        heal: Replace what this origin gives birth to with ones, to see if the fault needs it.
        watch_reads: Keep `last_read`, for a step that raises when it meets a bad value.
    """

    def __init__(
        self, module: nn.Module, *, heal: Origin | None = None, watch_reads: bool = False
    ) -> None:
        super().__init__(module)
        self.last_read: Taint = {}
        self.last_extracted: Taint = {}
        self._heal = heal.identity if heal else None
        self._watch_reads = watch_reads
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()
        self._named: WeakKeyDictionary[Any, list[tuple[Kind, str, Tensor]]] = WeakKeyDictionary()
        self._exchanged: Taint = {}

    def name(self, kind: Kind, tensors: Mapping[str, Tensor]) -> None:
        """Introduce tensors that exist before the step. They are read only if something fails."""
        for place, tensor in tensors.items():
            if is_inexact(tensor):
                self._named.setdefault(_storage(tensor), []).append((kind, place, tensor))

    def taint_of(self, tensor: Tensor, reader: Site | None = None) -> Taint:
        """Return the origins of a tensor that is known to hold a non-finite value."""
        storage = _storage(tensor)
        if storage not in self._taints:
            known = self._named.get(storage, [])
            origins = [found(*entry, reader) for entry in known if not is_finite(entry[2])]
            # A back end may deliver a collective's result through buffers of its own.
            unknown = self._exchanged or {found("outside", None, tensor, reader): None}
            self._taints[storage] = dict.fromkeys(origins) or unknown
        return self._taints[storage]

    def on_op(self, call: OpCall) -> Any:
        op, args, kwargs, site = call
        if is_collective(op):
            return self._communicate(op, args, kwargs, site)
        if self._watch_reads:
            self.last_read = self._inherited(_inputs(call), site) or self.last_read
        written = call.writes
        before = {id(tensor): tensor.clone() for tensor in written if is_inexact(tensor)}
        result = op(*args, **kwargs)
        if isinstance(result, float) and not math.isfinite(result):
            self.last_extracted = self._inherited(_inputs(call), site)
        for position, output in enumerate(_outputs(result, written)):
            if not is_inexact(output) or _is_view(op, output, args):
                continue
            if not is_finite(output):
                self._mark(call, before, output, position)
            elif id(output) in before and _fills_storage(output):
                self._taints.pop(_storage(output), None)
        return result

    def _mark(self, call: OpCall, before: dict[int, Tensor], output: Tensor, position: int) -> None:
        op, args, kwargs, site = call
        inputs = _inputs(call)
        carriers = [t for t in inputs if not is_finite(before.get(id(t), t))]
        taint = self._inherited(carriers, site, before)
        values = exact_values(output)
        bad = non_finite_mask(values)
        name = display_name(op)
        born: Origin | None = None
        if "empty" in name:
            born = Origin("uninitialised", site, bad=by_axis(bad))
        elif name == "lift_fresh" or (_has_constant(args, kwargs) and not _has_nan(carriers)):
            is_mask = not has_nan(values)
            description = describe_tensor(output)
            born = Origin("constant", site, None, by_axis(bad), description, is_mask=is_mask)
            taint = {} if name == "lift_fresh" else taint
        else:
            earlier = [before.get(id(t), t) for t in carriers]
            new = _newly_bad(op, values, bad, earlier, taint)
            if new is not None:
                old_args = tuple(before.get(id(arg), arg) for arg in args)
                birth = Birth(op, old_args, kwargs, output, position, new, partial(_run, op))
                op_fault, bad = classify(birth, site), new
                like_mask = is_mask_like(values) or name in EXTREMES
                born = Origin(
                    "op", site, bad=by_axis(bad), op_fault=op_fault, could_be_mask=like_mask
                )
                if name in _NORMALISING and op_fault.cause == "empty_reduction":
                    taint = {o: trail for o, trail in taint.items() if not only_masks(o)}
        if born is not None and born.identity == self._heal:
            values.masked_fill_(bad, 1)
        elif born is not None:
            taint[born] = Trail(site, None)
        if id(output) in before and not _fills_storage(output):
            taint = self._taints.get(_storage(output), {}) | taint
        self._taints[_storage(output)] = most_relevant(taint)

    def _inherited(
        self, inputs: list[Tensor], site: Site, before: dict[int, Tensor] | None = None
    ) -> Taint:
        taint: Taint = {}
        for tensor in inputs:
            if before is not None or not is_finite(tensor):
                for origin, trail in self.taint_of(tensor, site).items():
                    taint.setdefault(origin, Trail(site, trail))
        return taint

    def _communicate(self, op: Op, args: Any, kwargs: dict[str, Any], site: Site) -> Any:
        """Mark a collective's buffers without reading them: it may still be running."""
        tensors = [t for t in tensors_in([*args, *kwargs.values()]) if is_inexact(t)]
        taint: Taint = {Origin("remote", site): None}
        for tensor in tensors:
            taint = self._taints.get(_storage(tensor), {}) | taint
        self._exchanged = most_relevant(self._exchanged | taint)
        result = op(*args, **kwargs)
        for tensor in (*tensors, *tensors_in(result)):
            if _storage(tensor) not in self._named:
                self._taints[_storage(tensor)] = most_relevant(taint)
        return result


def _newly_bad(
    op: Op, values: Tensor, bad: Tensor, carriers: list[Tensor], taint: Taint
) -> Tensor | None:
    """Return the elements that this op made bad itself, or `None` if it only passed some on."""
    if not carriers:
        return bad
    masks_only = all(origin.is_mask for origin in taint)
    if masks_only and display_name(op) in EXTREMES and not is_pointwise(op):
        return bad
    if masks_only or display_name(op) in _NORMALISING:
        nans = values.isnan()
        only_negative = not any((t == math.inf).any() for t in map(exact_values, carriers))
        if nans.any() and not _has_nan(carriers) and (masks_only or only_negative):
            return nans
        # A masked class that is then chosen as the target gives a loss of +inf.
        if masks_only and "loss" in display_name(op):
            return bad
    if is_pointwise(op) and all(t.layout == torch.strided for t in carriers):
        new = bad.clone()
        for carrier in carriers:
            spread = exact_values(carrier).expand(bad.shape)
            for target, piece in zip(pieces(new), pieces(spread), strict=True):
                target &= piece.isfinite()
        return new if new.any() else None
    return None


def _inputs(call: OpCall) -> list[Tensor]:
    """Return the floating-point arguments whose values the result depends on."""
    name = display_name(call.op)
    takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
    return [] if takes_only_a_shape else list(filter(is_inexact, call.reads))


def _outputs(result: Any, written: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return _outputs(op(*args, **kwargs), written_tensors(op, args, kwargs))


def _is_view(op: Op, output: Tensor, args: tuple[Any, ...]) -> bool:
    if only_reshapes(op):
        return True
    is_alias = op.is_view or display_name(op) == "unsafe_view"
    return is_alias and display_name(op) != "lift_fresh" and _storage(output) is _storage(args[0])


def _has_constant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values()))


def _has_nan(tensors: list[Tensor]) -> bool:
    return any(map(has_nan, tensors))


def _storage(tensor: Tensor) -> Any:
    return stored_values(tensor).untyped_storage()


def _fills_storage(tensor: Tensor) -> bool:
    return stored_values(tensor).nbytes >= _storage(tensor).nbytes()
