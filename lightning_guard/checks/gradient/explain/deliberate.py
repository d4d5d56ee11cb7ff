"""Recognise ways of tying samples together that nobody writes by mistake."""

from collections import defaultdict

import torch

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.explain.locate import traced_pair
from lightning_guard.checks.gradient.probe.conditions import STEADY
from lightning_guard.checks.gradient.verdict import GradientVerdict, coupled
from lightning_guard.engine.ops.compare_values import Comparison, Relation
from lightning_guard.engine.ops.graph import Call, Key, Value
from lightning_guard.engine.ops.graph_diff import ancestors, differences, origins

_CUTS = ("split", "split_with_sizes", "slice", "unsafe_split")


def selects(call: Call) -> bool:
    """Say whether an op ranks values and tells which it has picked, as `topk` and `sort` do."""
    is_real, last = bool(call.inputs) and call.inputs[0].is_float, call.outputs[-1].tensor
    gives_places = last is not None and last.dtype is torch.int64 and call.name != "_to_copy"
    return is_real and (gives_places or "median" in call.name)


def deliberate_coupling(sweep: BatchSizeSweep) -> GradientVerdict | None:
    """Return a note if a gradient that is no mean of its parts has a reason in the method."""
    prober, whole = sweep.prober, sweep.top
    part = max(whole // 2, sweep.smallest)
    run, other = traced_pair(prober, (range(whole), STEADY), (range(part), STEADY), widened=True)
    calls = ancestors(run.loss)
    # Clamping the weights does not depend on the batch. Moving them along its gradient does.
    edits = (c for c in run.trace.calls if c.edits_weights and not all(v.static for v in c.inputs))
    if edit := next(edits, None):
        how = "the step moves its own weights by what the whole batch gives"
        return coupled(f"{how}, as sharpness-aware training does", edit.site)
    compare = Comparison(whole, part, run.rounding.values)
    for start in origins(differences(run.loss, other.loss, compare)):
        if selects(start.call):
            how = f"`{start.call.site.op}` picks some samples by comparing them with the others"
            return coupled(f"{how}, as hard-example mining does", start.call.site)
    twins = {call.key: call for call in other.trace.calls}
    cut = _cut_into_roles(calls, twins, compare)
    how = "the step cuts the batch into parts with different roles, such as support and queries"
    return coupled(how, cut.site) if cut else None


def _cut_into_roles(calls: list[Call], twins: dict[Key, Call], compare: Comparison) -> Call | None:
    """Find where the rows are cut into a fixed number of parts, all of which reach the loss."""
    used = {value for call in calls for value in call.inputs}
    cuts: dict[tuple[Value, int], list[Call]] = defaultdict(list)
    for call in calls:
        twin, axis = twins.get(call.key), call.settings.get("dim", 0)
        if call.name in _CUTS and twin and len(twin.outputs) == len(call.outputs):
            grows = call.inputs[0].shape[axis] != twin.inputs[0].shape[axis]
            cuts[call.inputs[0], axis] += [call] * grows
    for (source, axis), own in cuts.items():
        parts = [value.shape[axis] for call in own for value in call.outputs if value in used]
        # Two views of each sample that are joined and cut apart again still follow the samples.
        pairs = (pair for c in own for pair in zip(c.outputs, twins[c.key].outputs, strict=True))
        is_whole = len(parts) > 1 and sum(parts) == source.shape[axis]
        if is_whole and not all(compare(*pair) is Relation.SAME for pair in pairs):
            return own[0]
    return None
