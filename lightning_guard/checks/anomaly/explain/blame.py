"""From a symptom to a fault: trace a rerun, blame one origin, find its samples and try a fix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from lightning_guard.checks.anomaly.explain.not_reproduced import not_reproduced
from lightning_guard.checks.anomaly.explain.observer import Observation, Sink
from lightning_guard.checks.anomaly.explain.samples import find_samples
from lightning_guard.checks.anomaly.explain.sign import find_sign
from lightning_guard.checks.anomaly.explain.wording import Located, describe
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.checks.anomaly.fix.proof import try_fixes
from lightning_guard.checks.anomaly.trace.decisions import DecisionTracer
from lightning_guard.checks.anomaly.trace.origins import (
    Origin,
    Taint,
    distinct_origins,
    only_copied,
    path_of,
)
from lightning_guard.checks.anomaly.trace.taint import NanTracer
from lightning_guard.engine.batches.bisect import sample_layout
from lightning_guard.engine.batches.tree import clone_batch, tensor_leaves
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.rerun.step_record import EarlierStep
from lightning_guard.engine.tensors.finite import is_finite
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.fields import Position
from lightning_guard.findings.render import listed

MOST_HEALED = 3

_SINK_ORDER = ("error", "stand_in", "loss", "output", "buffer", "gradient")
# An exception or an early return has many possible causes, so a value is blamed only on proof.
_NEEDS_PROOF = ("error", "stand_in")
# Uninitialised memory comes late: the step may have overwritten it, piece by piece.
_KIND_ORDER = ("input", "state", "op", "constant", "kernel", "outside", "uninitialised", "remote")


class Scope(NamedTuple):
    """What a diagnosis is told of the run.

    Attributes:
        loader_size: How many samples the loader says that the batch has.
        is_about_data: False if the samples and the code are known to be innocent.
        ordinary: The latest step that passed its test.
        usual_loss: The size of the run's losses so far.
        was_edited: The backward pass had left the gradients finite.
        hooks: The user's hooks that run after backward, and that a rerun leaves out.
    """

    loader_size: int | None = None
    is_about_data: bool = True
    ordinary: EarlierStep | None = None
    usual_loss: float | None = None
    was_edited: bool = False
    hooks: Sequence[str] = ()


def diagnose(
    rerun: Rerun[Observation], symptom: Symptom, scope: Scope
) -> Iterator[tuple[Fault, bool]]:
    """Yield ever fuller diagnoses, each with whether only the search for a fix is still to come.

    So a caller has the best so far if a rerun is cut short. Deliberate values yield nothing.
    """
    record, tracer = rerun.record, DecisionTracer if rerun.options.has_decided else NanTracer
    seen = rerun.run(mode=tracer(rerun.module))

    def with_caveat(fault: Fault) -> Fault:
        state = listed(rerun.not_rewound, 3)
        caveat = f"The rerun began with {state} as the step had left it, so was not exact."
        return fault.with_fact("Inexact", caveat) if state else fault

    if not seen.sinks:
        fault = not_reproduced(rerun, symptom, was_edited=scope.was_edited, hooks=scope.hooks)
        yield with_caveat(fault), False
        return
    harmful = [sink for sink, taint in seen.sinks.items() if not _is_deliberate(sink, taint)]
    if (sink := min(harmful, key=lambda sink: _SINK_ORDER.index(sink.kind), default=None)) is None:
        return
    taint = seen.sinks[sink]
    origin = seen.refused_by_op or _blame(rerun, sink, taint) or _refused_by_code(rerun, seen)
    if origin is None:
        return
    found = Located(origin, sink, path_of(taint.get(origin)))
    # Users ask whether the transfer is at fault.
    on_cpu = record.cpu_batch.get(origin.place or "")
    if origin.kind == "input" and on_cpu is not None and on_cpu.is_cpu:
        found.finite_on_cpu = is_finite(on_cpu)
    yield (fault := with_caveat(describe(found, record.position))), False
    if origin.kind == "state":
        yield replace(fault, sound_at=_last_sound(rerun, sink, scope.ordinary)), False
    elif origin.kind != "remote" and (scope.is_about_data or origin.is_from_data):
        if layout := sample_layout(record.batch, scope.loader_size):
            find_samples(rerun, found, taint, layout)
        yield with_caveat(describe(found, record.position)), True
        found.sign = find_sign(rerun, origin)
        found.fix, found.underflow = try_fixes(rerun, origin, scope.usual_loss)
        yield with_caveat(describe(found, record.position)), False


def most_telling(diagnoses: list[tuple[Fault | None, Symptom]]) -> Fault | None:
    """Choose among the ranks' diagnoses. A fault spreads, so most ranks see only its effects."""

    def distance_from_origin(entry: tuple[Fault, Symptom]) -> tuple[bool, ...]:
        fault, symptom = entry
        return (
            fault.origin in (None, "remote"),
            # A collective receives into uninitialised memory, as a kernel does.
            fault.origin in ("uninitialised", "kernel"),
            not (symptom.loss or symptom.results),
            fault.stage == "backward",
        )

    entries = [(fault, symptom) for fault, symptom in diagnoses if fault is not None]
    return min(entries, key=distance_from_origin)[0] if entries else None


def _is_deliberate(sink: Sink, taint: Taint) -> bool:
    """Say whether a buffer or an output only holds a mask, a sentinel or a missing target."""
    if sink.kind not in ("buffer", "output"):
        return False
    if sink.has_nan and taint and all(origin.is_like_a_mask for origin in taint):
        return False  # a mask holds no NaN
    if sink.is_number and any(map(_is_log_of_zero, taint)):
        return False  # nor does one number mask anything
    return all(
        origin.is_like_a_mask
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
    """Return the origin without which the fault goes away. Masked targets, say, are harmless."""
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
    """Say whether a rerun no longer fails in this way. A different exception counts as that."""
    try:
        return not experiment().has(sink.kind)
    except Exception:
        if sink.kind != "error":
            raise
        return True


def _run_healed(rerun: Rerun[Observation], origin: Origin) -> Observation:
    if origin.kind != "input":
        tracer = NanTracer(rerun.module, heals=lambda other: other.identity == origin.identity)
        return rerun.run(mode=tracer)
    batch = clone_batch(rerun.record.batch)
    exact_values(tensor_leaves(batch)[str(origin.place)]).nan_to_num_(1, 1, 1)
    return rerun.run(batch)


def _needs_any_op(rerun: Rerun[Observation], sink: Sink) -> bool:
    """Heal all ops at once, since a fault such as an overflow may be born in several."""
    tracer = NanTracer(rerun.module, heals=lambda o: o.kind == "op" and not o.could_be_mask)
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


def _last_sound(
    rerun: Rerun[Observation], sink: Sink, ordinary: EarlierStep | None
) -> Position | None:
    """Return the position of the last ordinary step, if the state has gone bad since then."""
    with suppress(Exception, CannotRerun):
        if ordinary and rerun.run_earlier(ordinary).has(sink.kind):
            return ordinary.position
    return None
