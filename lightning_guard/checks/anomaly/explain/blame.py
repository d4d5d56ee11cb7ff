"""From a symptom to a fault: trace a rerun, blame one origin, and find its samples."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import (
    Fault,
    Located,
    NotReproduced,
    Sink,
    Symptom,
)
from lightning_guard.checks.anomaly.trace.origins import (
    Origin,
    Taint,
    Trail,
    by_axis,
    distinct_origins,
    path_of,
)
from lightning_guard.checks.anomaly.trace.taint import Tracer
from lightning_guard.compat.dispatch import has_compiled_code
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.bisect import SampleSearch, sample_layout
from lightning_guard.engine.batches.layout import Layout
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.finding import Stage

MOST_HEALED = 3
_SINK_ORDER = ("error", "loss", "output", "buffer", "gradient")
# Uninitialised memory comes late: the step may have overwritten it, piece by piece.
_KIND_ORDER = ("input", "state", "op", "constant", "outside", "uninitialised", "remote")
_CAUSES = {"input": "bad_input", "state": "bad_state", "constant": "domain"}
_CAUSES |= {"uninitialised": "not_reproducible", "outside": "unknown", "remote": "unknown"}
_COPYING_OPS = frozenset({"clone", "to", "cat", "stack", "index", "index_select", "copy", "gather"})


def diagnose(
    rerun: Rerun[Observation],
    symptom: Symptom,
    loader_size: int | None = None,
    on_located: Callable[[Fault], None] = do_nothing,
) -> Fault | None:
    """Return the fault, or `None` if every bad value turns out to be deliberate.

    Args:
        on_located: Gets the fault before the search for its samples, which may be cut short.
    """
    record, raised = rerun.record, rerun.options.error is not None
    sinks = rerun.run(mode=Tracer(rerun.module, watch_reads=raised)).sinks
    if not sinks:
        detail = NotReproduced(symptom, compiled_only=not raised and _fails_compiled(rerun))
        fault = Fault(record.position, "not_reproducible", symptom.stage, detail)
        return replace(fault, not_rewound=rerun.not_rewound)
    harmful = [sink for sink, taint in sinks.items() if not _is_deliberate(sink, taint)]
    sink = min(harmful, key=lambda sink: _SINK_ORDER.index(sink.kind), default=None)
    if sink is None or (origin := _blame(rerun, sink, sinks[sink])) is None:
        return None
    fault = replace(_located(record, sink, sinks[sink], origin), not_rewound=rerun.not_rewound)
    on_located(fault)
    layout = sample_layout(record.batch, loader_size)
    if layout is None or origin.kind in ("state", "remote"):
        return fault
    guesses = _input_guesses(record, sinks[sink], layout) if origin.kind == "input" else []
    if len(guesses) == 1:
        return replace(fault, samples=guesses[0], batch_size=layout.size)
    search = SampleSearch(record.batch, layout, lambda batch: rerun.run(batch).has(sink.kind))
    samples = search.find(origin.bad, guesses)
    follows_data = not (samples and search.is_guess)
    return replace(fault, samples=samples, batch_size=layout.size, follows_data=follows_data)


def most_telling(diagnoses: list[tuple[Fault | None, Symptom]]) -> Fault | None:
    """Choose among the ranks' diagnoses. A fault spreads, so most ranks see only its effects."""

    def distance_from_origin(entry: tuple[Fault, Symptom]) -> tuple[bool, ...]:
        fault, symptom = entry
        return (
            not isinstance(fault.detail, Located) or fault.detail.kind == "remote",
            fault.cause == "not_reproducible",  # a collective receives into uninitialised memory
            not (symptom.loss or symptom.results),
            fault.stage == "backward",
        )

    entries = [(fault, symptom) for fault, symptom in diagnoses if fault is not None]
    return min(entries, key=distance_from_origin)[0] if entries else None


def _located(record: StepRecord, sink: Sink, taint: Taint, origin: Origin) -> Fault:
    kind, site = origin.kind, origin.site
    detail = Located(kind, site, origin.description, origin.op_fault, sink, path_of(taint[origin]))
    cause = origin.op_fault.cause if origin.op_fault else _CAUSES[kind]
    if kind != "input" and kind != "state":
        stage: Stage = "backward" if site and site.backward else "forward"
        return Fault(record.position, cause, stage, detail, site=site)
    # Users ask whether the transfer is at fault.
    on_cpu = record.cpu_batch.get(origin.place or "")
    if kind == "input" and on_cpu is not None and on_cpu.is_cpu:
        detail = detail._replace(finite_on_cpu=is_finite(on_cpu))
    return Fault(record.position, cause, kind, detail, place=origin.place)


def _is_deliberate(sink: Sink, taint: Taint) -> bool:
    """A buffer or an output may hold a mask, a sentinel, or a missing target passed along."""
    if sink.kind not in ("buffer", "output"):
        return False
    return all(
        origin.is_mask
        or origin.could_be_mask
        or (sink.kind == "buffer" and _is_log_of_zero(origin) and _only_copied(trail, origin.site))
        or origin.kind in ("constant", "uninitialised")
        or (origin.kind == "state" and sink.kind == "buffer")
        or (origin.kind in ("input", "state") and _only_copied(trail))
        for origin, trail in taint.items()
    )


def _is_log_of_zero(origin: Origin) -> bool:
    fault = origin.op_fault
    return fault is not None and (fault.cause, fault.result) == ("domain", "-inf")


def _only_copied(trail: Trail | None, birth: Site | None = None) -> bool:
    while trail is not None and (trail.site.op in _COPYING_OPS or trail.site is birth):
        trail = trail.earlier
    return trail is None


def _blame(rerun: Rerun[Observation], sink: Sink, taint: Taint) -> Origin | None:
    """Pick the origin that the fault needs. Others, such as masked targets, only ride along."""
    ranked = sorted(distinct_origins(taint), key=lambda o: _KIND_ORDER.index(o.kind))
    candidates = [origin for origin in ranked if not origin.is_mask] or ranked[::-1]
    # An exception has many possible causes, so a bad value near it is blamed only on proof.
    needs_proof = sink.kind == "error"
    if len(candidates) == 1 and not needs_proof:
        return candidates[0]
    for origin in [o for o in candidates if o.kind in ("input", "op", "constant")][:MOST_HEALED]:
        if not _run_healed(rerun, origin).has(sink.kind):
            return origin
    state = next((origin for origin in candidates if origin.kind == "state"), None)
    if needs_proof:
        return state if state and not state.is_mask else None
    return state or next(iter(candidates), None)


def _run_healed(rerun: Rerun[Observation], origin: Origin) -> Observation:
    if origin.kind != "input":
        return rerun.run(mode=Tracer(rerun.module, heal=origin))
    batch = clone_batch(rerun.record.batch)
    exact_values(tensor_leaves(batch)[str(origin.place)]).nan_to_num_(1, 1, 1)
    return rerun.run(batch)


def _fails_compiled(rerun: Rerun[Observation]) -> bool:
    try:
        return has_compiled_code() and bool(rerun.run(compiled=True).sinks)
    except CannotRerun:
        return False


def _input_guesses(record: StepRecord, taint: Taint, layout: Layout) -> list[list[int]]:
    """Return the samples that arrived bad: by member and kind of value, and all together.

    More than one group needs an experiment, since a member may hold masked NaNs and a harmful Inf.
    """
    leaves = tensor_leaves(record.batch)
    groups = []
    for leaf in (leaves[o.place or ""] for o in taint if o.kind == "input" and not o.is_mask):
        axis = layout.axis_within(record.batch, leaf)
        if axis is None or leaf.layout != torch.strided:
            return []
        groups += [
            by_axis(bad)[axis].nonzero().flatten().tolist() for bad in (leaf.isnan(), leaf.isinf())
        ]
    groups.append(sorted({sample for group in groups for sample in group}))
    return [list(group) for group in dict.fromkeys(map(tuple, groups)) if group]
