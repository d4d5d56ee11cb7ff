"""From a symptom to a finding: trace a rerun, blame one origin, and find its samples."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lightning_guard.checks.anomaly import messages as wording
from lightning_guard.checks.anomaly.explain.classify import describe
from lightning_guard.checks.anomaly.explain.observer import Outcome, Sink
from lightning_guard.checks.anomaly.explain.origins import Origin, Trail, by_axis, distinct_origins
from lightning_guard.checks.anomaly.explain.taint import Tracer
from lightning_guard.checks.anomaly.messages import Symptom
from lightning_guard.compat.patching import do_nothing
from lightning_guard.compat.tensors import has_compiled_code
from lightning_guard.engine.batches.bisect import SampleSearch, sample_layout
from lightning_guard.engine.batches.layout import Layout
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Reenactment
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.tensors.finite import exact_values, is_finite
from lightning_guard.findings.finding import Finding

MOST_HEALED = 3
_SINK_ORDER = ("error", "loss", "output", "buffer", "gradient")
# Uninitialised memory comes late: the step may have overwritten it, piece by piece.
_KIND_ORDER = ("input", "state", "op", "constant", "outside", "uninitialised", "remote")
_COPYING_OPS = frozenset({"clone", "to", "cat", "stack", "index", "index_select", "copy", "gather"})


def diagnose(
    reenactment: Reenactment,
    symptom: Symptom,
    loader_size: int | None = None,
    on_located: Callable[[Finding], None] = do_nothing,
) -> Finding | None:
    """Return the fault, or `None` if every bad value turns out to be deliberate.

    Args:
        on_located: Gets the finding before the search for its samples, which may be cut short.
    """
    record, raised = reenactment.record, reenactment.script.error is not None
    outcome = reenactment.run(mode=Tracer(reenactment.module, watch_reads=raised))
    if not outcome.sinks:
        compiled_only = not raised and _fails_compiled(reenactment)
        return wording.not_reproduced(
            record.position, symptom, reenactment.not_rewound, compiled_only=compiled_only
        )
    harmful = [sink for sink in outcome.sinks if not _is_deliberate(sink)]
    if not harmful:
        return None
    sink = min(harmful, key=lambda sink: _SINK_ORDER.index(sink.kind))

    def still_fails(outcome: Outcome) -> bool:
        return any(other.kind == sink.kind for other in outcome.sinks)

    origin = _blame(reenactment, sink, still_fails)
    if origin is None:
        return None
    finding = wording.located(record.position, sink, origin)
    if origin.kind == "input":
        finding = _with_transfer_verdict(finding, record, origin)
    if reenactment.not_rewound:
        finding.evidence["facts"]["Inexact"] = wording.inexact(reenactment.not_rewound)
    on_located(finding)
    layout = sample_layout(record.batch, loader_size)
    if layout is None or origin.kind in ("state", "remote"):
        return finding
    guesses = _input_guesses(record, sink, layout) if origin.kind == "input" else []
    if len(guesses) == 1:
        samples: list[int] | None = guesses[0]
    else:
        search = SampleSearch(record.batch, layout, lambda b: still_fails(reenactment.run(b)))
        samples = search.find(origin.bad, guesses)
        if samples and search.is_guess:
            finding.evidence["follows_data"] = False
            finding.evidence["facts"]["Caveat"] = (
                "Replacing these samples did not remove the fault: it may follow their position "
                "or a random draw."
            )
    return replace(
        finding, samples=samples, evidence=finding.evidence | {"batch_size": layout.size}
    )


def describe_without_rerun(
    record: StepRecord, batch: Any, symptom: Symptom, reason: str
) -> Finding:
    bad = {place: t for place, t in tensor_leaves(batch).items() if not is_finite(t)}
    listing = "; ".join(f"{place}: {describe(tensor)}" for place, tensor in list(bad.items())[:3])
    facts = {"Batch": listing or "Every tensor in it is finite."} if batch is not None else {}
    return wording.not_located(record.position, symptom, reason, facts)


def most_telling(findings: list[tuple[Finding | None, Symptom]]) -> Finding | None:
    """Choose among the ranks' diagnoses. A fault spreads, so most ranks see only its effects."""

    def distance_from_origin(entry: tuple[Finding, Symptom]) -> tuple[bool, ...]:
        finding, symptom = entry
        is_located = "reached" in finding.evidence and not finding.evidence.get("from_another_rank")
        return (
            not is_located,
            finding.cause == "not_reproducible",  # a collective receives into uninitialised memory
            not (symptom.loss or symptom.results),
            finding.stage == "backward",
        )

    entries = [(finding, symptom) for finding, symptom in findings if finding is not None]
    return min(entries, key=distance_from_origin)[0] if entries else None


def fault_key(finding: Finding) -> str:
    """Return what makes two findings the same fault."""
    place = re.sub(r"\[\d+\](?=.)", "[]", finding.evidence.get("place") or "")
    parts = (finding.phase, finding.cause, finding.stage, finding.op, finding.file, finding.line)
    return "|".join(map(str, (*parts, finding.module, place)))


def _is_deliberate(sink: Sink) -> bool:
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
        for origin, trail in sink.taint.items()
    )


def _is_log_of_zero(origin: Origin) -> bool:
    verdict = origin.verdict
    return verdict is not None and (verdict.cause, verdict.result) == ("domain", "-inf")


def _only_copied(trail: Trail | None, birth: Site | None = None) -> bool:
    while trail is not None and (trail.site.op in _COPYING_OPS or trail.site is birth):
        trail = trail.earlier
    return trail is None


def _blame(
    reenactment: Reenactment, sink: Sink, still_fails: Callable[[Outcome], bool]
) -> Origin | None:
    """Pick the origin that the fault needs. Others, such as masked targets, only ride along."""
    ranked = sorted(distinct_origins(sink.taint), key=lambda o: _KIND_ORDER.index(o.kind))
    candidates = [origin for origin in ranked if not origin.is_mask] or ranked[::-1]
    # An exception has many possible causes, so a bad value near it is blamed only on proof.
    needs_proof = sink.kind == "error"
    if len(candidates) == 1 and not needs_proof:
        return candidates[0]
    for origin in [o for o in candidates if o.kind in ("input", "op", "constant")][:MOST_HEALED]:
        if not still_fails(_run_healed(reenactment, origin)):
            return origin
    state = next((origin for origin in candidates if origin.kind == "state"), None)
    if needs_proof:
        return state if state and not state.is_mask else None
    return state or next(iter(candidates), None)


def _run_healed(reenactment: Reenactment, origin: Origin) -> Outcome:
    if origin.kind != "input":
        return reenactment.run(mode=Tracer(reenactment.module, heal=origin))
    batch = clone_batch(reenactment.record.batch)
    exact_values(tensor_leaves(batch)[str(origin.place)]).nan_to_num_(1, 1, 1)
    return reenactment.run(batch)


def _fails_compiled(reenactment: Reenactment) -> bool:
    try:
        return has_compiled_code() and bool(reenactment.run(compiled=True).sinks)
    except CannotRerun:
        return False


def _input_guesses(record: StepRecord, sink: Sink, layout: Layout) -> list[list[int]]:
    """Return the samples that arrived bad: by member and kind of value, and all together.

    More than one group needs an experiment, since a member may hold masked NaNs and a harmful Inf.
    """
    leaves = tensor_leaves(record.batch)
    groups = []
    for leaf in (leaves[o.place or ""] for o in sink.taint if o.kind == "input" and not o.is_mask):
        axis = layout.axis_within(record.batch, leaf)
        if axis is None or leaf.layout != torch.strided:
            return []
        groups += [
            by_axis(bad)[axis].nonzero().flatten().tolist() for bad in (leaf.isnan(), leaf.isinf())
        ]
    groups.append(sorted({sample for group in groups for sample in group}))
    return [list(group) for group in dict.fromkeys(map(tuple, groups)) if group]


def _with_transfer_verdict(finding: Finding, record: StepRecord, origin: Origin) -> Finding:
    """Compare with the batch as it was on the host: users ask whether the transfer is at fault."""
    on_host = record.host_batch.get(origin.place or "")
    if on_host is None or on_host.device.type != "cpu":
        return finding
    finite = is_finite(on_host)
    evidence: dict[str, Any] = finding.evidence | {"finite_on_host": finite}
    if not finite:
        evidence["facts"]["Transfer"] = "Not at fault: the values were bad on the host already."
        return replace(finding, evidence=evidence)
    return replace(
        finding,
        summary=f"{origin.place} was finite on the host and holds NaN or Inf on the device.",
        hint=(
            "Check on_after_batch_transfer and transfer_batch_to_device if you define them, and "
            "any cast to half precision; otherwise suspect the copy: a pinned buffer reused "
            "during a non_blocking transfer, or faulty device memory."
        ),
        evidence=evidence,
    )
