"""Follow non-finite values through a rerun. An op passes on its inputs' origins, or is one."""

import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.classify import (
    EXTREMES,
    SOFTMAX_LIKE,
    Birth,
    classify,
    outputs_of,
)
from lightning_guard.checks.anomaly.trace.origins import (
    COPYING_OPS,
    UNKNOWN_SOURCE,
    Kind,
    Origin,
    Source,
    Taint,
    Trail,
    by_axis,
    found,
    is_mask_like,
    most_relevant,
)
from lightning_guard.checks.anomaly.trace.unwritten import is_only_unwritten, mark_unwritten
from lightning_guard.compat.dispatch import (
    Op,
    has_tag,
    is_collective,
    is_view,
    only_reshapes,
    result_names,
    tensors_in,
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
"""The name that a finding gives as the op if code outside torch wrote the value."""

_NORMALISING = SOFTMAX_LIKE | {"sub"}  # a hand-written softmax subtracts the maximum


class NanTracer(OpMode):
    """Tracks origins per storage, so that views and in-place edits need no rules of their own.

    Args:
        heals: Chooses origins whose values are replaced with ones, to see if the fault needs them.
    """

    def __init__(
        self, module: nn.Module, *, heals: Callable[[Origin], bool] = lambda origin: False
    ) -> None:
        super().__init__(module)
        self.last_extracted: Taint = {}
        self._heals = heals
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()
        self._named: WeakKeyDictionary[Any, list[tuple[Kind, str, Tensor]]] = WeakKeyDictionary()
        self._sources: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()
        self._read_at: dict[Site, Source] = {}
        self._exchanged: Taint = {}
        self._so_far: Taint = {}
        self._allocated: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        self._padded: WeakSet[Any] = WeakSet()

    def name(self, kind: Kind, tensors: Mapping[str, Tensor]) -> None:
        """Introduce tensors that exist before the step. They are read only if something fails."""
        for place, tensor in tensors.items():
            inputs = frozenset([place] if kind == "input" else [])
            self._sources.setdefault(storage_key(tensor), Source(None, place, inputs, not inputs))
            if is_inexact(tensor):
                self._named.setdefault(storage_key(tensor), []).append((kind, place, tensor))

    @property
    def born(self) -> Taint:
        """The origins among the ops so far, other than those of masks."""
        return {o: t for o, t in self._so_far.items() if o.kind == "op" and not o.could_be_mask}

    def source_of(self, tensor: Tensor) -> Source:
        return self._sources.get(storage_key(tensor), UNKNOWN_SOURCE)

    def taint_of(self, tensor: Tensor, reader: Site | None = None) -> Taint:
        """Return the origins of a tensor that is known to hold a non-finite value."""
        storage = storage_key(tensor)
        if storage not in self._taints:
            known = self._named.get(storage, [])
            origins = [found(*entry, reader) for entry in known if not is_finite(entry[2])]
            self._taints[storage] = dict.fromkeys(origins) or self._unexplained(tensor, reader)
        return self._taints[storage]

    def inherited(self, carriers: list[Tensor], site: Site) -> Taint:
        """Return the origins that an op's non-finite inputs pass on to its results."""
        taint: Taint = {}
        for tensor in carriers:
            for origin, trail in self.taint_of(tensor, site).items():
                taint.setdefault(origin, Trail(site, trail))
        return taint

    def on_op(self, call: OpCall) -> Any:
        op, args, _, site = call
        if is_collective(op):
            return self._communicate(call)
        written = call.writes
        before = {id(tensor): tensor.clone() for tensor in written if is_inexact(tensor)}
        result = call.run()
        if isinstance(result, float) and not math.isfinite(result):
            self.last_extracted = self.inherited(bad_inputs(call), site)
        outputs = outputs_of(result, written)
        if outputs and _is_view(op, outputs[0], args):
            return result
        if not site.backward:
            self._note_source(call, outputs)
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

    def _note_source(self, call: OpCall, outputs: list[Tensor]) -> None:
        read = list(map(self.source_of, _values_read(call)))
        inputs = frozenset[str]().union(*(each.inputs for each in read))
        site, place = read[0][:2] if read and call.site.op in COPYING_OPS else (call.site, None)
        source = Source(site, place, inputs, any(each.uses_state for each in read))
        self._read_at[call.site] = source
        self._sources.update((storage_key(output), source) for output in outputs)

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
        """Return the non-finite values that code outside torch may have read, for a later test."""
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
        """Give a non-finite output its inputs' origins, and a new one if this op is at fault."""
        op, args, kwargs, site = call
        name, values = display_name(op), exact_values(output)
        inputs = [t for t in _values_read(call) if storage_key(t) not in self._padded]
        carriers = [t for t in inputs if not is_finite(before.get(id(t), t))]
        earlier = [before.get(id(t), t) for t in carriers]
        is_fresh = name == "lift_fresh"
        taint = {} if is_fresh else self.inherited(carriers, site)
        bad, born = non_finite_mask(values), None
        if is_fresh or (_has_constant(args, kwargs) and not any(map(has_nan, carriers))):
            born = Origin("constant", site, None, by_axis(bad), describe_tensor(output))
            born.is_mask = not has_nan(values)
            if is_fresh and bad.ndim:  # perhaps back from NumPy
                taint = self._suspects(born)
        elif (new := _newly_bad(op, values, bad, earlier, taint)) is not None:
            old_args = tuple(self._unpadded(before.get(id(arg), arg)) for arg in args)
            birth = Birth(op, old_args, kwargs, output, position, bad := new)
            op_fault = classify(birth, site)
            born = Origin("op", site, bad=by_axis(bad), op_fault=op_fault, element=birth.first_bad)
            born.could_be_mask = is_mask_like(values) or name in EXTREMES
            # A derivative's operands come from what its forward op has read.
            forward = site._replace(backward=False, derivative=False)
            born.fed_by = self._read_at.get(forward, UNKNOWN_SOURCE)
            if name in _NORMALISING and op_fault.cause == "empty_reduction":
                # Any other -inf that reaches a softmax is there to mask.
                kept = [o for o in taint if o.kind in ("input", "op") and not o.is_like_a_mask]
                taint = {origin: taint[origin] for origin in kept}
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

    def _communicate(self, call: OpCall) -> Any:
        """Mark a collective's buffers without reading them: it may still be running."""
        tensors = list(filter(is_inexact, tensors_in([*call.args, *call.kwargs.values()])))
        taint: Taint = {Origin("remote", call.site): None}
        for tensor in tensors:
            taint = self._taints.get(storage_key(tensor), {}) | taint
        self._exchanged = most_relevant(self._exchanged | taint)
        result = call.run()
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
    if masks_only and display_name(op) in EXTREMES and not has_tag(op, "pointwise"):
        return bad
    if masks_only or display_name(op) in _NORMALISING:
        nans = values.isnan()
        only_negative = not any((t == math.inf).any() for t in map(exact_values, carriers))
        if nans.any() and not any(map(has_nan, carriers)) and (masks_only or only_negative):
            return nans
        # A masked class that is then chosen as the target gives a loss of +inf.
        if masks_only and "loss" in display_name(op):
            return bad
    if has_tag(op, "pointwise") and all(t.layout == torch.strided for t in carriers):
        new = bad.clone()
        for carrier in carriers:
            spread = exact_values(carrier).expand(bad.shape)
            for target, piece in zip(pieces(new), pieces(spread), strict=True):
                target &= piece.isfinite()
        return new if new.any() else None
    return None


def bad_inputs(call: OpCall) -> list[Tensor]:
    return [tensor for tensor in _values_read(call) if not is_finite(tensor)]


def _values_read(call: OpCall) -> list[Tensor]:
    """Return the arguments whose values, and not only whose shapes, the result depends on."""
    name = display_name(call.op)
    return [] if name.endswith("_like") or name.startswith("new_") else call.reads


def _is_view(op: Op, output: Tensor, args: tuple[Any, ...]) -> bool:
    if only_reshapes(op):
        return True
    name = display_name(op)
    is_alias = (is_view(op) or name == "unsafe_view") and name != "lift_fresh"
    return is_alias and storage_key(output) is storage_key(args[0])


def _has_constant(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values()))


def _fills_storage(tensor: Tensor) -> bool:
    return stored_values(tensor).nbytes >= storage_key(tensor).nbytes()
