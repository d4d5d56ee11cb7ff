"""Find the samples behind a fault, what they are called, and what sets them apart."""

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.explain.wording import Located
from lightning_guard.checks.anomaly.trace.origins import Origin, Taint, by_axis
from lightning_guard.engine.batches.bisect import OUTLIER_FACTOR, SampleSearch
from lightning_guard.engine.batches.layout import Layout
from lightning_guard.engine.batches.tree import members, tensor_leaves
from lightning_guard.engine.rerun.rerun import Rerun

_NAMES_A_SAMPLE = re.compile(
    r"(?i)(?<![a-z])(id|idx|index|key|uid|uuid|path|file|filename|name)s?\W*$"
)
_LONGEST_NAME = 200
_DEEPEST = 3


def find_samples(rerun: Rerun[Observation], found: Located, taint: Taint, layout: Layout) -> None:
    batch, origin, found.batch_size = rerun.record.batch, found.origin, layout.size
    guesses = _input_guesses(batch, taint, layout) if origin.kind == "input" else []
    if len(guesses) == 1:
        found.samples = guesses[0]
        return
    search = SampleSearch(batch, layout, lambda other: rerun.run(other).has(found.sink.kind))
    found.samples = search.find(origin.bad, guesses)
    found.follows_data = not (found.samples and search.is_guess)
    if found.follows_data and origin.op_fault:
        found.traits = list(_traits(batch, layout, found.samples or [], origin))


def identifiers(batch: Any, samples: list[int], size: int) -> dict[str, list[int | str]]:
    """Return what the batch calls some of its samples, by the place of those names.

    >>> identifiers({"__key__": ["a", "b"], "label": torch.tensor([7, 8])}, [1], 2)
    {'batch["__key__"]': ['b']}
    """
    return {
        place: [value if type(value) is int else str(value)[:_LONGEST_NAME] for value in chosen]
        for place, column in _columns(batch, size, "batch", 0)
        if (chosen := [column[sample] for sample in samples])
    }


def _columns(node: Any, size: int, place: str, depth: int) -> Iterator[tuple[str, list[Any]]]:
    is_array = isinstance(node, (Tensor, np.ndarray)) and node.shape == (size,)
    column = node.tolist() if is_array else node
    if isinstance(column, (list, tuple)) and len(column) == size:
        if all(isinstance(each, dict) for each in column):  # one record for each sample
            for key in set(column[0]).intersection(*column):
                values = [each[key] for each in column]
                yield from _columns(values, size, f'{place}[:]["{key}"]', _DEEPEST)
            return
        is_named = bool(_NAMES_A_SAMPLE.search(place.replace("__", "")))
        is_text = all(isinstance(each, (str, os.PathLike)) for each in column)
        # What repeats is a label, and a text with spaces is the data itself.
        is_name = is_text and not any(" " in str(each) for each in column)
        is_name |= is_named and (is_text or all(type(each) is int for each in column))
        if is_name and len(set(column)) == size:
            yield place, list(column)
            return
    for suffix, member in (members(node) or ()) if depth < _DEEPEST else ():
        yield from _columns(member, size, place + suffix, depth + 1)


def _traits(batch: Any, layout: Layout, samples: list[int], origin: Origin) -> Iterator[str]:
    """Describe the members that feed the op, where the guilty samples differ from the others."""
    leaves, operand = tensor_leaves(batch), origin.op_fault.value if origin.op_fault else None
    # With no weights in between, the operand is a function of the data alone.
    direct = None if origin.fed_by.uses_state else operand
    for place in sorted(origin.fed_by.inputs):
        leaf = leaves[place]
        axis = layout.axis_within(batch, leaf)
        if axis is None or leaf.layout != torch.strided or leaf.is_complex() or not leaf.numel():
            continue
        rows = leaf.detach().movedim(axis, 0).reshape(layout.size, -1).float()
        lows, highs = (each.cpu() for each in rows.aminmax(dim=1))
        peaks = lows.abs().maximum(highs.abs())
        is_guilty = torch.tensor([not samples or n in samples for n in range(layout.size)])
        typical = peaks[~is_guilty].max() if not is_guilty.all() else torch.inf
        tests = {
            "reaches {:.3g}": (peaks > OUTLIER_FACTOR * typical, peaks, False),
            "has negative values, such as {:.3g}": (lows < 0, lows, (direct or 0) < 0),
            "is {:.3g} throughout a sample": ((lows == highs) & (rows.shape[1] > 1), lows, False),
            "has zeros": ((rows == 0).any(1).cpu(), lows, direct == 0),
        }
        for words, (has_it, values, explains) in tests.items():
            sets_apart = has_it.equal(is_guilty) and not is_guilty.all()
            if sets_apart or (explains and (has_it & is_guilty).any()):
                yield f"`{place}` {words.format(float(values[has_it & is_guilty][0]))}"
                break


def _input_guesses(batch: Any, taint: Taint, layout: Layout) -> list[list[int]]:
    """Return the samples that arrived bad: by member and kind of value, and all together.

    More than one group needs an experiment, since a member may hold masked NaNs and a harmful Inf.
    """
    leaves = tensor_leaves(batch)
    groups = []
    for leaf in (leaves[o.place or ""] for o in taint if o.kind == "input" and not o.is_mask):
        axis = layout.axis_within(batch, leaf)
        if axis is None or leaf.layout != torch.strided:
            return []
        for bad in (leaf.isnan(), leaf.isinf()):
            groups.append(by_axis(bad)[axis].nonzero().flatten().tolist())
    groups.append(sorted({sample for group in groups for sample in group}))
    return [list(group) for group in dict.fromkeys(map(tuple, groups)) if group]
