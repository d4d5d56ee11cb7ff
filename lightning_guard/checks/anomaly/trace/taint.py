"""Follow non-finite values through a rerun: each inherits its inputs' origin, or is born here."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.classify import (
    EXTREMES,
    SOFTMAX_LIKE,
    classify,
)
from lightning_guard.checks.anomaly.trace.birth import Birth, is_pointwise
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
from lightning_guard.checks.anomaly.trace.sources import Sources
from lightning_guard.checks.anomaly.trace.unwritten import is_only_unwritten, mark_unwritten
from lightning_guard.compat.dispatch import (
    Op,
    is_collective,
    is_view,
    only_reshapes,
    result_names,
    tensors_in,
    written_tensors,
)
from lightning_guard.compat.tensors import storage_key, stored_values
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

KERNEL = "custom kernel"
"""Stands for the op where there is none."""

_NORMALISING = SOFTMAX_LIKE | {"sub"}  # a hand-written softmax subtracts the maximum


class NanTracer(OpMode):
    """Tracks origins per storage, so that views and in-place edits need no rules of their own.

    Args:
        heals: Replace what such origins give birth to with ones, to see if the fault needs it.
    """

    def __init__(
        self, module: nn.Module, *, heals: Callable[[Origin], bool] = lambda origin: False
    ) -> None:
        super().__init__(module)
        self.sources = Sources()
        self.last_extracted: Taint = {}
        self._heals = heals
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()
        self._named: WeakKeyDictionary[Any, list[tuple[Kind, str, Tensor]]] = WeakKeyDictionary()
        self._exchanged: Taint = {}
        self._so_far: Taint = {}
        self._allocated: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        self._padded: WeakSet[Any] = WeakSet()

    def name(self, kind: Kind, tensors: Mapping[str, Tensor]) -> None:
        """Introduce tensors that exist before the step. They are read only if something fails."""
        for place, tensor in tensors.items():
            self.sources.name(place, tensor, is_input=kind == "input")
            if is_inexact(tensor):
                self._named.setdefault(storage_key(tensor), []).append((kind, place, tensor))

    @property
    def born(self) -> Taint:
        """What ops have made so far, other than masks."""
        return {
            o: trail for o, trail in self._so_far.items() if o.kind == "op" and not o.could_be_mask
        }

    def taint_of(self, tensor: Tensor, reader: Site | None = None) -> Taint:
        """Return the origins of a tensor that is known to hold a non-finite value."""
        storage = storage_key(tensor)
        if storage not in self._taints:
            known = self._named.get(storage, [])
            origins = [found(*entry, reader) for entry in known if not is_finite(entry[2])]
            self._taints[storage] = dict.fromkeys(origins) or self._unexplained(tensor, reader)
        return self._taints[storage]

    def on_op(self, call: OpCall) -> Any:
        op, args, kwargs, site = call
        if is_collective(op):
            return self._communicate(op, args, kwargs, site)
        written = call.writes
        before = {id(tensor): tensor.clone() for tensor in written if is_inexact(tensor)}
        result = op(*args, **kwargs)
        if isinstance(result, float) and not math.isfinite(result):
            self.last_extracted = self._inherited(inputs_of(call), site)
        outputs = _outputs(result, written)
        if outputs and _is_view(op, outputs[0], args):
            return result
        if not site.backward:
            self.sources.note(site, call.reads if _reads_values(op) else [], outputs)
        for position, output in enumerate(outputs):
            if not is_inexact(output):
                continue
            if "empty" in display_name(op):
                self._allocated[storage_key(output)] = site
                mark_unwritten(exact_values(output))
            elif is_finite(output):
                if id(output) in before and _fills_storage(output):
                    self._taints.pop(storage_key(output), None)
            elif position and "sumexp" in "".join(result_names(op)[position:][:1]):
                # Attention kernels pad these statistics with Inf, for their own backward alone.
                self._padded.add(storage_key(output))
            else:
                self._mark(call, before, output, position)
        return result

    def _unexplained(self, tensor: Tensor, reader: Site | None) -> Taint:
        """Return the possible origins of a value that no op has written."""
        allocation = self._allocated.get(storage_key(tensor))
        if allocation and is_only_unwritten(exact_values(tensor)):
            return {found("uninitialised", None, tensor, allocation): Trail(allocation, None)}
        if self._exchanged:  # a back end may deliver a collective's result through its own buffers
            return self._exchanged
        kernel = allocation and allocation._replace(op=KERNEL)
        own = found("kernel" if kernel else "outside", None, tensor, kernel or reader)
        return most_relevant({own: kernel and Trail(kernel, None)} | self._suspects(own))

    def _suspects(self, unseen: Origin) -> Taint:
        """Return what code that we cannot see into may have read. Healing each will tell."""
        if (unseen.is_mask and unseen.kind == "constant") or unseen.site is None:
            return {}
        for entries in list(self._named.values()):
            for kind, _, tensor in entries:
                if kind == "input" and not is_finite(tensor):
                    self._so_far = self.taint_of(tensor, unseen.site) | self._so_far
        return {
            origin: Trail(unseen.site, trail)
            for origin, trail in self._so_far.items()
            if origin.kind in ("input", "op") and not origin.is_mask
        }

    def _mark(self, call: OpCall, before: dict[int, Tensor], output: Tensor, position: int) -> None:
        op, args, kwargs, site = call
        inputs = [t for t in inputs_of(call) if storage_key(t) not in self._padded]
        carriers = [t for t in inputs if not is_finite(before.get(id(t), t))]
        is_fresh = display_name(op) == "lift_fresh"
        taint = {} if is_fresh else self._inherited(carriers, site, before)
        values = exact_values(output)
        bad = non_finite_mask(values)
        name = display_name(op)
        born: Origin | None = None
        if is_fresh or (_has_constant(args, kwargs) and not _has_nan(carriers)):
            is_mask = not has_nan(values)
            description = describe_tensor(output)
            born = Origin("constant", site, None, by_axis(bad), description, is_mask=is_mask)
            if is_fresh and bad.ndim:  # perhaps back from NumPy
                taint = self._suspects(born)
        else:
            earlier = [before.get(id(t), t) for t in carriers]
            new = _newly_bad(op, values, bad, earlier, taint)
            if new is not None:
                old_args = tuple(self._unpadded(before.get(id(arg), arg)) for arg in args)
                birth = Birth(op, old_args, kwargs, output, position, new, partial(_run, op))
                op_fault, bad = classify(birth, site), new
                like_mask = is_mask_like(values) or name in EXTREMES
                born = Origin(
                    "op", site, bad=by_axis(bad), op_fault=op_fault, could_be_mask=like_mask
                )
                born.element, born.fed_by = birth.first_bad, self.sources.feeding(site)
                if name in _NORMALISING and op_fault.cause == "empty_reduction":
                    taint = {o: trail for o, trail in taint.items() if not only_masks(o)}
        if born is not None and self._heals(born):
            values.masked_fill_(bad, 1)
        elif born is not None:
            taint[born] = Trail(site, None)
        if id(output) in before and not _fills_storage(output):
            taint = self._taints.get(storage_key(output), {}) | taint
        self._taints[storage_key(output)] = taint = most_relevant(taint)
        self._so_far = most_relevant(self._so_far | taint)

    def _unpadded(self, operand: Any) -> Any:
        is_padded = isinstance(operand, Tensor) and storage_key(operand) in self._padded
        return operand.nan_to_num(0, 0, 0) if is_padded else operand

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
            taint = self._taints.get(storage_key(tensor), {}) | taint
        self._exchanged = most_relevant(self._exchanged | taint)
        result = op(*args, **kwargs)
        for tensor in (*tensors, *tensors_in(result)):
            if storage_key(tensor) not in self._named:
                self._taints[storage_key(tensor)] = most_relevant(taint)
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


def inputs_of(call: OpCall) -> list[Tensor]:
    """Return the floating-point arguments whose values the result depends on."""
    return list(filter(is_inexact, call.reads)) if _reads_values(call.op) else []


def _reads_values(op: Op) -> bool:
    name = display_name(op)
    return not (name.endswith("_like") or name.startswith("new_"))


def _outputs(result: Any, written: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return _outputs(op(*args, **kwargs), written_tensors(op, args, kwargs))


def _is_view(op: Op, output: Tensor, args: tuple[Any, ...]) -> bool:
    if only_reshapes(op):
        return True
    is_alias = is_view(op) or display_name(op) == "unsafe_view"
    return (
        is_alias
        and display_name(op) != "lift_fresh"
        and storage_key(output) is storage_key(args[0])
    )


def _has_constant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values()))


def _has_nan(tensors: list[Tensor]) -> bool:
    return any(map(has_nan, tensors))


def _fills_storage(tensor: Tensor) -> bool:
    return stored_values(tensor).nbytes >= storage_key(tensor).nbytes()
