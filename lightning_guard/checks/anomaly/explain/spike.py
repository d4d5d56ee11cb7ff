"""Locate a spike: compare the size of every op's result with an ordinary run of the same step."""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from lightning_guard.checks.anomaly.detect.spikes import Spike
from lightning_guard.checks.anomaly.explain.explainer import Explainer
from lightning_guard.checks.anomaly.explain.observer import Observation, observe
from lightning_guard.checks.anomaly.fault import Fault, Symptom
from lightning_guard.engine.batches.bisect import SampleSearch, sample_layout
from lightning_guard.engine.ops.graph import Key, Trace
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.rerun.rerun import Rerun, RerunOptions
from lightning_guard.engine.rerun.step_record import EarlierStep, StepRecord
from lightning_guard.engine.tensors.finite import is_inexact, pieces
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.fields import Position, Stage

# A leap builds up over several ops. Its start is the first to reach the cube root of the largest
# ratio, kept between these: less is ordinary variation, and more is beyond doubt.
_LEAST_LEAP, _CLEAR_LEAP = 3.0, 30.0
_MOST_LEFT = 0.25
"""At most this share of a spike may remain without the samples that carry it."""
_LARGEST = "The gradient of {}, with norm {:.3g}."


def explain_spike(
    explainer: Explainer,
    record: StepRecord,
    options: RerunOptions,
    spike: Spike,
    ordinary: EarlierStep | None,
) -> Fault:
    """Return the diagnosis of the rank whose rerun spikes most. A collective."""
    ranks, fault = explainer.ranks, _unlocated(record.position, spike)
    # Another batch may have another shape, which the other ranks' collectives would not.
    ordinary = ordinary if ranks.world_size == 1 else None
    locate = partial(_locate, spike, ordinary, explainer.loader_size(record))
    with explainer.interruptible(record, Symptom(loss=True), fault):
        own = explainer.attempt(locate, record, options, ranks, partial(observe, measure=True))
        if isinstance(own, str):
            own = fault.with_fact("No rerun", f"The step could not be rerun: {own}.")
        faults = ranks.gather(explainer.with_rows(own, record))
        return max(faults, key=lambda each: each.evidence.get("on_rerun", 0))


def _unlocated(position: Position, spike: Spike) -> Fault:
    """Return what is known of a spike without a rerun."""
    evidence = spike._asdict()
    largest = evidence.pop("largest")
    summary = f"The {spike.quantity} is {spike.value:.3g}: finite, but close to overflowing."
    if spike.recent:
        recent = "it was recently between {:.3g} and {:.3g}".format(*spike.recent)
        summary = f"The {spike.quantity} leapt to {spike.value:.3g}; {recent}."
    return Fault(
        "spike",
        summary,
        severity="warning",
        facts={"Largest": _LARGEST.format(*largest)} if largest else {},
        evidence=evidence,
        fields={"module": largest and largest[0].rpartition(".")[0]},
        position=position,
        stage="forward" if spike.quantity == "loss" else "backward",
    )


def _locate(
    spike: Spike, ordinary: EarlierStep | None, loader_size: int | None, rerun: Rerun[Observation]
) -> Fault:
    """Find the samples that carry a spike and the op where it starts."""
    record, fault = rerun.record, _unlocated(rerun.record.position, spike)

    def size_of(seen: Observation) -> float:
        values = seen.losses if spike.quantity == "loss" else seen.gradient_norms
        return max(values, default=-math.inf)

    size = size_of(rerun.run(mode=(wild := Trace(rerun.module, measure=_peak))))
    if not size > spike.limit:
        return fault
    fault.evidence["on_rerun"] = size
    if layout := sample_layout(record.batch, loader_size):
        search = SampleSearch(record.batch, layout, lambda b: size_of(rerun.run(b)) > spike.limit)
        fault.samples, fault.batch_size = search.find(), layout.size
        if fault.samples and len(fault.samples) < layout.size:
            others = EarlierStep(record.position, record.step, search.without(fault.samples))
            usual = spike.recent[1] if spike.recent else 0
            # Where all samples have risen, taking out the largest also gets below the limit.
            if size_of(rerun.run_earlier(others)) - usual <= _MOST_LEFT * (size - usual):
                ordinary = others
            else:
                fault.samples = None
    if ordinary is None:
        return fault
    tame = Trace(rerun.module, measure=_peak)
    if size_of(rerun.run_earlier(ordinary, tame)) > spike.limit:
        hint = "Lower the learning rate or set gradient_clip_val: a recent update overshot."
        verdict = "An earlier batch spikes now too: the weights are at fault."
        return replace(fault, hint=hint, harms_model=True).with_fact("Verdict", verdict)
    if (leap := _first_leap(_peaks(wild), _peaks(tame))) is None:
        return fault
    site, peak, usual = leap
    start = f"This op's result reaches {peak:.3g}, against {usual:.3g} on ordinary samples."
    stage: Stage = "backward" if site.backward else "forward"
    return replace(fault, site=site, stage=stage, fields={}, facts={"Start": start} | fault.facts)


def _peak(tensor: Tensor) -> float:
    parts = (piece for piece in pieces(exact_values(tensor)) if piece.numel() and is_inexact(piece))
    return max((float(piece.abs().nan_to_num(0, 0).max()) for piece in parts), default=0.0)


def _peaks(trace: Trace) -> dict[Key, float]:
    return {
        call.key: call.outputs[0].measurement or 0.0
        for call in trace.calls
        if call.outputs and call.site.module is not None
        if not (call.is_view or call.communicates or "empty" in call.name)
    }


def _first_leap(wild: dict[Key, float], tame: dict[Key, float]) -> tuple[Site, float, float] | None:
    """Return the first op whose result is far larger than on ordinary samples, and both sizes."""
    leaps, usual = [], 0.0
    for key, peak in wild.items():
        # An op that only the wild run made is measured against the op before it.
        if (usual := tame.get(key, usual)) > 0:
            leaps.append((key[0], peak, usual))
    largest = max((peak / usual for _, peak, usual in leaps), default=0.0)
    threshold = max(_LEAST_LEAP, min(_CLEAR_LEAP, largest ** (1 / 3)))
    return next((leap for leap in leaps if leap[1] / leap[2] >= threshold), None)
