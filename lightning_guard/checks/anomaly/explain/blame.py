"""From a symptom to a fault: trace a rerun, blame one origin, find its samples and try a fix."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lightning_guard.checks.anomaly.explain.draws import blame_compiled_code
from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.explain.samples import with_samples
from lightning_guard.checks.anomaly.explain.sign import with_sign
from lightning_guard.checks.anomaly.fault import Fault, Located, NotReproduced, Sink, Symptom
from lightning_guard.checks.anomaly.fix.proof import with_fix
from lightning_guard.checks.anomaly.trace.decisions import DecisionTracer
from lightning_guard.checks.anomaly.trace.origins import (
    Origin,
    Taint,
    distinct_origins,
    only_copied,
    path_of,
)
from lightning_guard.checks.anomaly.trace.taint import Tracer
from lightning_guard.compat.cudnn import rnns_with_dropout
from lightning_guard.compat.patching import do_nothing
from lightning_guard.engine.batches.bisect import sample_layout
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.finding import Position, Stage

MOST_HEALED = 3

_SINK_ORDER = ("error", "stand_in", "loss", "output", "buffer", "gradient")
# An exception or an early return has many possible causes, so a value is blamed only on proof.
_NEEDS_PROOF = ("error", "stand_in")
# Uninitialised memory comes late: the step may have overwritten it, piece by piece.
_KIND_ORDER = ("input", "state", "op", "constant", "kernel", "outside", "uninitialised", "remote")
_CAUSES = {"input": "bad_input", "state": "bad_state", "constant": "domain"}
_CAUSES |= {"uninitialised": "not_reproducible"}


class Scope(NamedTuple):
    """How far a diagnosis goes once the origin is known.

    Attributes:
        loader_size: How many samples the loader says that the batch has.
        is_about_data: False if the samples and the code are known to be innocent.
        wants_fix: Says whether a fault will be reported, and not only counted.
        calm: The latest ordinary step.
        usual_loss: The size of the run's losses so far.
        on_located: Gets the fault before the further reruns, which may be cut short.
    """

    loader_size: int | None = None
    is_about_data: bool = True
    wants_fix: Callable[[Fault], bool] = lambda fault: True
    calm: EarlierStep | None = None
    usual_loss: float | None = None
    on_located: Callable[[Fault], None] = do_nothing


def diagnose(rerun: Rerun[Observation], symptom: Symptom, scope: Scope) -> Fault | None:
    """Return the fault, or `None` if every bad value turns out to be deliberate."""
    record, options = rerun.record, rerun.options
    has_decided = options.error is not None or options.stand_in is not None
    seen = rerun.run(mode=(DecisionTracer if has_decided else Tracer)(rerun.module))
    if not seen.sinks:
        follows = None if has_decided else blame_compiled_code(rerun)
        if rerun.condition is None:
            has_other_masks = any(rnn.training for rnn in rnns_with_dropout(rerun.module))
            detail = NotReproduced(symptom, follows, has_other_masks)
            fault = Fault(record.position, "not_reproducible", symptom.stage, detail)
            return replace(fault, not_rewound=rerun.not_rewound)
        seen = rerun.run(mode=Tracer(rerun.module))

    harmful = [sink for sink, taint in seen.sinks.items() if not _is_deliberate(sink, taint)]
    sink = min(harmful, key=lambda sink: _SINK_ORDER.index(sink.kind), default=None)
    if sink is None:
        return None
    taint = seen.sinks[sink]
    origin = seen.refused_by_op or _blame(rerun, sink, taint) or _refused_by_code(rerun, seen)
    if origin is None:
        return None
    fault = _located(record, sink, taint, origin)
    fault = replace(fault, not_rewound=rerun.not_rewound, has_other_draws=bool(rerun.condition))
    scope.on_located(fault)

    if origin.kind == "state":
        return replace(fault, sound_at=_last_sound(rerun, sink, scope.calm))
    if origin.kind == "remote" or not (scope.is_about_data or fault.is_from_data):
        return fault
    if not rerun.condition and (layout := sample_layout(record.batch, scope.loader_size)):
        scope.on_located(fault := with_samples(rerun, fault, origin, taint, layout))
    if not scope.wants_fix(fault):
        return fault
    return with_fix(rerun, with_sign(rerun, fault), scope.usual_loss)


def most_telling(diagnoses: list[tuple[Fault | None, Symptom]]) -> Fault | None:
    """Choose among the ranks' diagnoses. A fault spreads, so most ranks see only its effects."""

    def distance_from_origin(entry: tuple[Fault, Symptom]) -> tuple[bool, ...]:
        fault, symptom = entry
        return (
            not isinstance(fault.detail, Located) or fault.detail.kind == "remote",
            # A collective receives into uninitialised memory, as a kernel does.
            isinstance(fault.detail, Located) and fault.detail.kind in ("uninitialised", "kernel"),
            not (symptom.loss or symptom.results),
            fault.stage == "backward",
        )

    entries = [(fault, symptom) for fault, symptom in diagnoses if fault is not None]
    return min(entries, key=distance_from_origin)[0] if entries else None


def _located(record: StepRecord, sink: Sink, taint: Taint, origin: Origin) -> Fault:
    kind, site, path = origin.kind, origin.site, path_of(taint.get(origin))
    detail = Located(kind, site, origin.description, origin.op_fault, sink, path, origin.element)
    cause = origin.op_fault.cause if origin.op_fault else _CAUSES.get(kind, "unknown")
    if kind != "input" and kind != "state":
        stage: Stage = "backward" if site and site.backward else "forward"
        from_data = bool(origin.fed_by.inputs) and not origin.fed_by.uses_state
        return Fault(
            record.position,
            cause,
            stage,
            detail,
            site=site,
            uses_weights=origin.fed_by.uses_state,
            is_from_data=from_data,
        )
    # Users ask whether the transfer is at fault.
    on_cpu = record.cpu_batch.get(origin.place or "")
    if kind == "input" and on_cpu is not None and on_cpu.is_cpu:
        detail = detail._replace(finite_on_cpu=is_finite(on_cpu))
    return Fault(
        record.position, cause, kind, detail, place=origin.place, is_from_data=kind == "input"
    )


def _is_deliberate(sink: Sink, taint: Taint) -> bool:
    """A buffer or an output may hold a mask, a sentinel, or a missing target passed along."""
    if sink.kind not in ("buffer", "output"):
        return False
    if sink.has_nan and taint and all(origin.is_mask or origin.could_be_mask for origin in taint):
        return False  # a mask holds no NaN
    if sink.is_number and any(map(_is_log_of_zero, taint)):
        return False  # nor does one number mask anything
    return all(
        origin.is_mask
        or origin.could_be_mask
        or (sink.kind == "buffer" and _is_log_of_zero(origin) and only_copied(trail, origin.site))
        or origin.kind in ("constant", "uninitialised")
        or (origin.kind == "state" and sink.kind == "buffer")
        or (origin.kind in ("input", "state") and only_copied(trail))
        for origin, trail in taint.items()
    )


def _is_log_of_zero(origin: Origin) -> bool:
    fault = origin.op_fault
    return fault is not None and (fault.cause, fault.result) == ("domain", "-inf")


def _blame(rerun: Rerun[Observation], sink: Sink, taint: Taint) -> Origin | None:
    """Pick the origin that the fault needs. Others, such as masked targets, only ride along."""
    ranked = sorted(distinct_origins(taint), key=lambda o: _KIND_ORDER.index(o.kind))
    candidates = [origin for origin in ranked if not origin.is_mask] or ranked[::-1]
    needs_proof = sink.kind in _NEEDS_PROOF
    if len(candidates) == 1 and not needs_proof:
        return candidates[0]
    for origin in [o for o in candidates if o.kind in ("input", "op", "constant")][:MOST_HEALED]:
        if _is_rid_of(sink, partial(_run_healed, rerun, origin)):
            return origin
    # These cannot be healed. What came before code that we cannot see into was only a guess.
    rest = [o for o in candidates if o.kind in ("state", "kernel", "outside")]
    if needs_proof:
        born = [origin for origin in candidates if origin.kind == "op"]
        if born and _needs_any_op(rerun, sink):
            return born[0]
        return next((origin for origin in rest if not origin.is_mask), None)
    return next(iter(rest or candidates), None)


def _is_rid_of(sink: Sink, experiment: Callable[[], Observation]) -> bool:
    """A step that gets past its exception may meet another, for a value that was not healed."""
    try:
        return not experiment().has(sink.kind)
    except Exception:
        if sink.kind != "error":
            raise
        return True


def _run_healed(rerun: Rerun[Observation], origin: Origin) -> Observation:
    if origin.kind != "input":
        return rerun.run(mode=Tracer(rerun.module, heals=lambda o: o.identity == origin.identity))
    batch = clone_batch(rerun.record.batch)
    exact_values(tensor_leaves(batch)[str(origin.place)]).nan_to_num_(1, 1, 1)
    return rerun.run(batch)


def _needs_any_op(rerun: Rerun[Observation], sink: Sink) -> bool:
    """Heal all ops at once, since a fault such as an overflow may be born in several."""
    tracer = Tracer(rerun.module, heals=lambda o: o.kind == "op" and not o.could_be_mask)
    return _is_rid_of(sink, partial(rerun.run, mode=tracer))


def _refused_by_code(rerun: Rerun[Observation], seen: Observation) -> Origin | None:
    """Blame the value that the step tested last, if the other answer gets past its `raise`."""
    if seen.refused_by_code is None:
        return None
    with suppress(Exception):  # the value does harm further on
        overruled = rerun.run(mode=DecisionTracer(rerun.module, overrule=seen.decisions))
        if overruled.raised == seen.raised:
            return None
    return seen.refused_by_code


def _last_sound(rerun: Rerun[Observation], sink: Sink, calm: EarlierStep | None) -> Position | None:
    """If the batch before passed then and fails now, the state has gone bad since."""
    with suppress(Exception, CannotRerun):
        if calm and rerun.run_earlier(calm).has(sink.kind):
            return calm.position
    return None
