"""Say which samples made a step raise, and what sets its batch apart from the earlier ones."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from traceback import extract_tb
from typing import Any

from torch import Tensor

from lightning_guard.checks.anomaly.explain.observer import raises_again
from lightning_guard.checks.anomaly.fault import Fault
from lightning_guard.checks.anomaly.trace.origins import by_axis
from lightning_guard.compat.devices import device_memory
from lightning_guard.compat.dispatch import tensors_in
from lightning_guard.compat.tensors import stored_values
from lightning_guard.engine.batches.bisect import SampleSearch
from lightning_guard.engine.batches.layout import Layout, layouts
from lightning_guard.engine.batches.ragged import has_cross_references
from lightning_guard.engine.batches.tree import tensor_leaves, with_members
from lightning_guard.engine.host import Host
from lightning_guard.engine.ops.source_location import site_in
from lightning_guard.engine.ranks import Ranks
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.step import Observer
from lightning_guard.findings.errors import is_a_device_assert, is_out_of_memory
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import counted
from lightning_guard.observe.batch_history import (
    BatchShapes,
    IndexBound,
    ShapeRange,
    bounds_in,
    shapes_of,
)

NO_SEARCH = "No search"
"""The label of the fact that says why the samples were not tested."""
_LONGEST_MESSAGE = 300
_ABOUT_SIZES = (RuntimeError, ValueError, IndexError, AssertionError)
_ABOUT_AN_INDEX = re.compile(r"(?i)index|out of bounds")
_HINTS = {
    "index": (
        "Correct these samples, or give the layer room for their values. Classes are counted "
        "from 0."
    ),
    "samples": "Look at these samples, and correct or drop them.",
    "shape": (
        "Make the step work for this shape, or keep such batches out, for example with "
        "`drop_last=True` or by cutting long samples."
    ),
    "step": "Look at this line, and at what has changed since the last step.",
    "out_of_memory": (
        "Use smaller batches with more accumulation, cap the samples' length, or use mixed "
        "precision or activation checkpointing."
    ),
}


def message_of(error: BaseException) -> str:
    text = str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def exception_fault(
    error: BaseException, position: Position, summary: str, hint: str, reason: str, *differs: str
) -> Fault:
    """Make a finding of an exception. `differs` are sentences on what sets its batch apart."""
    return Fault(
        "exception",
        f"{summary.rstrip('.:')}.",
        hint,
        reason,
        site=site_in(extract_tb(error.__traceback__)),
        facts={"Differs": " ".join(differs)} if differs else {},
        evidence={"exception": message_of(error), "differs": list(differs)},
        position=position,
        stage="backward" if is_from_backward(error) else "forward",
    )


def is_from_backward(error: BaseException) -> bool:
    return any(each.name == "_engine_run_backward" for each in extract_tb(error.__traceback__))


def step_fault(
    error: BaseException,
    record: StepRecord,
    earlier: ShapeRange,
    bounds: list[IndexBound],
    loader_size: int | None,
    is_alone: bool,
) -> Fault:
    """Explain an exception from the step or its backward pass."""
    shapes: BatchShapes = {}
    samples: list[int] | None = None
    differs, reason, obstacle = list[str](), "step", None
    layout = next(iter(layouts(record.batch, loader_size)), None)
    with suppress(RuntimeError):  # after a device-side assert, no tensor on it can be read
        shapes = shapes_of(record.batch)
        differs = list(_shape_differences(shapes, earlier, layout))
        reason = "shape" if differs and isinstance(error, _ABOUT_SIZES) else reason
        tensors = record.cpu_batch or tensor_leaves(record.batch)
        with suppress(RuntimeError):
            bounds = bounds_in(error, record.batch) or bounds
        # The step may mask a value that is out of range, and fail for another reason.
        is_about_an_index = is_a_device_assert(error) or _ABOUT_AN_INDEX.search(message_of(error))
        if is_about_an_index and (beyond := next(_beyond_bounds(tensors, bounds, layout), None)):
            differs, samples, reason = [beyond[0], *differs], beyond[1], "index"
    if is_out_of_memory(error):
        reason = "out_of_memory"
    elif layout and reason != "index" and not is_a_device_assert(error):
        try:
            samples = _search(error, record, layout, is_alone, has_passed=bool(earlier.lowest))
        except (Exception, CannotRerun) as failure:
            obstacle = str(failure) if isinstance(failure, CannotRerun) else "a rerun failed"
        reason = "samples" if samples else reason
    who = "Backward" if is_from_backward(error) else "The step"
    summary = f"{who} raised {message_of(error)}"
    fault = exception_fault(error, record.position, summary, _HINTS[reason], reason, *differs)
    if obstacle:
        fault.facts[NO_SEARCH] = f"The samples were not tested one by one: {obstacle}."
    if reason == "out_of_memory":
        fault.facts["Batch"] = _beside_the_largest(shapes, earlier)
    return replace(fault, samples=samples or None, batch_size=layout.size if layout else None)


def _shape_differences(
    shapes: BatchShapes, earlier: ShapeRange, layout: Layout | None
) -> Iterator[str]:
    said = set()
    for place, shape in shapes.items():
        lowest, highest = earlier.lowest.get(place), earlier.highest.get(place)
        if lowest is None or highest is None:
            if earlier.lowest:
                yield f"No earlier batch had `{place}`."
        elif len(shape) != len(lowest):
            yield f"`{place}` has the shape {list(shape)}; earlier ones had {len(lowest)} axes."
        else:
            for axis, (size, low, high) in enumerate(zip(shape, lowest, highest, strict=True)):
                if low <= size <= high or (axis, size) in said:
                    continue
                said.add((axis, size))
                before = f"all earlier ones had {low if low == high else f'{low} to {high}'}"
                if layout and (axis, size) == (layout.axis, layout.size):
                    yield f"This batch has {counted(size, 'row')}; {before}."
                else:
                    yield f"`{place}` has a size of {size} on axis {axis}; {before}."
    yield from (f"This batch lacks `{place}`." for place in earlier.lowest if place not in shapes)


def _beyond_bounds(
    tensors: dict[str, Tensor], bounds: list[IndexBound], layout: Layout | None
) -> Iterator[tuple[str, list[int] | None]]:
    for place, op, size, ignored in (each for each in bounds if each.place in tensors):
        values = tensors[place].cpu().long()
        is_bad = ((values < 0) | (values >= size)) & (values != (0 if ignored is None else ignored))
        if is_bad.any():
            room = f"takes ids up to {size - 1:,}" if op == "embedding" else f"has {size:,} classes"
            axis, samples = layout.axis_of(values) if layout else None, None
            if axis is not None and not (by_sample := by_axis(is_bad)[axis]).all():
                samples = by_sample.nonzero().flatten().tolist()
            yield f"`{place}` holds {int(values[is_bad][0])}, and `{op}` {room}.", samples


def _search(
    error: BaseException, record: StepRecord, layout: Layout, is_alone: bool, *, has_passed: bool
) -> list[int] | None:
    """Rerun the step on batches in which other samples stand in for the suspects."""
    if (is_alone and record.step.is_sharded) or has_cross_references(record.batch, layout):
        raise CannotRerun("this batch cannot be rearranged, or this rank cannot rerun it alone")
    options = RerunOptions(error=type(error))
    work = partial(raises_again, observer=Observer())
    with Rerun(record, options, Ranks(), work, alone=is_alone).opened() as rerun:
        if not rerun.run():
            raise CannotRerun("the step passed when it was run again")
        if layout.size == 1:
            return [0] if has_passed else None
        search = partial(SampleSearch, record.batch, layout)
        return search(rerun.run).find() or search(lambda b: rerun.run(_without_padding(b))).find()


def _without_padding(batch: Any) -> Any:
    """Cut off the padding, which one long sample adds to all others and which makes them fail."""
    needed: dict[int, int] = {}
    members = {place: x for place, x in tensor_leaves(batch).items() if x.ndim > 1 and x.numel()}
    for member in members.values():
        varies = by_axis(member != member[:1, -1:])[1].nonzero()
        length = member.shape[1]
        needed[length] = max(needed.get(length, 1), int(varies[-1]) + 1 if len(varies) else 1)
    return with_members(batch, {place: x[:, : needed[x.shape[1]]] for place, x in members.items()})


def _beside_the_largest(shapes: BatchShapes, earlier: ShapeRange) -> str:
    places = sorted(shapes, key=lambda place: -math.prod(shapes[place]))[:3]
    now = "; ".join(f"`{place}` is {list(shapes[place])}" for place in places)
    largest = [str(list(earlier.highest[place])) for place in places if place in earlier.highest]
    if not largest:
        return f"{now}. No batch has fitted yet."
    return f"{now}. Those that fitted were up to {' and '.join(largest)}."


def memory_in_words(host: Host) -> str:
    """Say how the device's memory is divided. None of this runs anything on the device."""
    weights = [*host.module.parameters(), *host.module.buffers()]
    states = [state for each in host.optimizers for state in each.state.values()]
    parts = {
        "weights": weights,
        "gradients": [each.grad for each in host.module.parameters() if each.grad is not None],
        "optimizer state": tensors_in([[*s.values()] for s in states if isinstance(s, dict)]),
    }
    sizes = {
        name: sum(stored_values(x).nbytes for x in tensors if x.device == host.device)
        for name, tensors in parts.items()
    }
    if memory := device_memory(host.device):
        sizes["activations and the rest"] = max(memory.allocated - sum(sizes.values()), 0)
    return ", ".join(f"{size / 1e6:,.1f} MB of {name}" for name, size in sizes.items()) + "."
