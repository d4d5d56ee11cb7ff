"""Follow non-finite values through a rerun: each inherits its inputs' origin, or is born here."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain import classify as causes
from lightning_guard.checks.anomaly.explain.origins import (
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
from lightning_guard.compat.tensors import (
    Op,
    TorchDispatchMode,
    decomposed,
    is_collective,
    stored_values,
    tensors_in,
    written_tensors,
)
from lightning_guard.engine.ops.source_location import Site, SiteFinder, display_name
from lightning_guard.engine.tensors.finite import (
    exact_values,
    has_nan,
    is_finite,
    is_inexact,
    non_finite_mask,
    pieces,
)

_NORMALISING = causes.SOFTMAX_LIKE | {"sub"}  # a hand-written softmax subtracts the maximum
_OVERWRITING = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli"})


class Tracer(TorchDispatchMode):
    """Tracks origins per storage, so that views and in-place edits need no rules of their own.

    Args:
        heal: Replace what this origin gives birth to with ones, to see if the fault needs it.
        watch_reads: Keep `last_read`, for a step that raises when it meets a bad value.
    """

    def __init__(
        self, module: nn.Module, *, heal: Origin | None = None, watch_reads: bool = False
    ) -> None:
        super().__init__()
        self.last_read: Taint = {}
        self.last_extracted: Taint = {}
        self._find_site = SiteFinder(module)
        self._heal = heal.identity if heal else None
        self._watch_reads = watch_reads
        self._taints: WeakKeyDictionary[Any, Taint] = WeakKeyDictionary()
        self._named: WeakKeyDictionary[Any, list[tuple[Kind, str, Tensor]]] = WeakKeyDictionary()
        self._exchanged: Taint = {}
        self._paused = False

    def name(self, kind: Kind, tensors: Mapping[str, Tensor]) -> None:
        """Introduce tensors that exist before the step. They are read only if something fails."""
        for place, tensor in tensors.items():
            if is_inexact(tensor):
                self._named.setdefault(_storage(tensor), []).append((kind, place, tensor))

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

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

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # where composite ops arrive whole
            with self:
                result = decomposed(op, args, kwargs)
            if result is not NotImplemented:
                return result
        site = self._find_site(op)
        if is_collective(op):
            return self._communicate(op, args, kwargs, site)
        if self._watch_reads:
            self.last_read = self._inherited(_inputs(op, args, kwargs), site) or self.last_read
        written = written_tensors(op, args, kwargs) if not _only_reshapes(op) else []
        before = {id(tensor): tensor.clone() for tensor in written if is_inexact(tensor)}
        result = op(*args, **kwargs)
        if isinstance(result, float) and not math.isfinite(result):
            self.last_extracted = self._inherited(_inputs(op, args, kwargs), site)
        for position, output in enumerate(_outputs(result, written)):
            if not is_inexact(output) or _is_view(op, output, args):
                continue
            if not is_finite(output):
                self._mark(op, args, kwargs, before, output, position, site)
            elif id(output) in before and _fills_storage(output):
                self._taints.pop(_storage(output), None)
        return result

    def _mark(
        self,
        op: Op,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        before: dict[int, Tensor],
        output: Tensor,
        position: int,
        site: Site,
    ) -> None:
        inputs = _inputs(op, args, kwargs)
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
            description = causes.describe(output)
            born = Origin("constant", site, None, by_axis(bad), description, is_mask=is_mask)
            taint = {} if name == "lift_fresh" else taint
        else:
            earlier = [before.get(id(t), t) for t in carriers]
            new = _newly_bad(op, values, bad, earlier, taint)
            if new is not None:
                old_args = tuple(before.get(id(arg), arg) for arg in args)
                call = causes.Call(op, old_args, kwargs, output, position, new, partial(_run, op))
                verdict, bad = causes.judge(call, site), new
                like_mask = is_mask_like(values) or name in causes.EXTREMES
                born = Origin(
                    "op", site, bad=by_axis(bad), verdict=verdict, could_be_mask=like_mask
                )
                if name in _NORMALISING and verdict.cause == "empty_reduction":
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
    if masks_only and display_name(op) in causes.EXTREMES and not causes.is_pointwise(op):
        return bad
    if masks_only or display_name(op) in _NORMALISING:
        nans = values.isnan()
        only_negative = not any((t == math.inf).any() for t in map(exact_values, carriers))
        if nans.any() and not _has_nan(carriers) and (masks_only or only_negative):
            return nans
        # A masked class that is then chosen as the target gives a loss of +inf.
        if masks_only and "loss" in display_name(op):
            return bad
    if causes.is_pointwise(op) and all(t.layout == torch.strided for t in carriers):
        new = bad.clone()
        for carrier in carriers:
            spread = exact_values(carrier).expand(bad.shape)
            for target, piece in zip(pieces(new), pieces(spread), strict=True):
                target &= piece.isfinite()
        return new if new.any() else None
    return None


def _inputs(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the floating-point arguments whose values the result depends on."""
    name = display_name(op)
    if name.endswith("_like") or name.startswith("new_"):
        return []
    args = args[1:] if name in _OVERWRITING else args
    others = [value for key, value in kwargs.items() if key != "out"]
    return [tensor for tensor in tensors_in([*args, *others]) if is_inexact(tensor)]


def _outputs(result: Any, written: list[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in (*tensors_in(result), *written)}.values())


def _run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return _outputs(op(*args, **kwargs), written_tensors(op, args, kwargs))


def _only_reshapes(op: Op) -> bool:
    return torch.Tag.inplace_view in op.tags


def _is_view(op: Op, output: Tensor, args: tuple[Any, ...]) -> bool:
    if _only_reshapes(op):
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
