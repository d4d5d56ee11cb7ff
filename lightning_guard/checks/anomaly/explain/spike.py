"""Locate a spike: compare the size of every op's result with a calm run of the same step."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.checks.anomaly.fault import Fault, Leap, Spiked
from lightning_guard.compat.dispatch import is_collective, is_view, tensors_in
from lightning_guard.engine.batches.bisect import SampleSearch, sample_layout
from lightning_guard.engine.ops.mode import OpCall, OpMode
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.rerun.rerun import Rerun
from lightning_guard.engine.rerun.step_record import EarlierStep
from lightning_guard.engine.tensors.finite import is_inexact, pieces
from lightning_guard.engine.tensors.norms import exact_values
from lightning_guard.findings.finding import Position, Stage

# A leap builds up over several ops. Its start is the first to reach the cube root of the largest
# ratio, kept between these: less is ordinary variation, and more is beyond doubt.
_LEAST_LEAP, _CLEAR_LEAP = 3.0, 30.0
_MOST_LEFT = 0.25
"""Of a spike, without the samples that carry it."""


def spike_fault(position: Position, spiked: Spiked) -> Fault:
    leap = spiked.leap
    is_backward = leap.site.backward if leap else spiked.spike.quantity != "loss"
    stage: Stage = "backward" if is_backward else "forward"
    module = spiked.largest and spiked.largest[0].rpartition(".")[0]
    site = leap.site if leap else None
    return Fault(position, "spike", stage, spiked, "warning", site=site, module=module)


def locate_spike(
    rerun: Rerun[Observation],
    spiked: Spiked,
    calm: EarlierStep | None,
    loader_size: int | None,
) -> Fault:
    """Find the samples that carry a spike and the op where it starts.

    Args:
        calm: An ordinary step.
    """
    spike, record = spiked.spike, rerun.record

    def size_of(seen: Observation) -> float:
        values = seen.losses if spike.quantity == "loss" else seen.gradient_norms
        return max(values, default=-math.inf)

    size = size_of(rerun.run(mode=(wild := _Peaks(rerun.module))))
    if not size > spike.limit:
        return spike_fault(record.position, spiked)
    spiked, samples = spiked._replace(on_rerun=size), None
    if layout := sample_layout(record.batch, loader_size):
        search = SampleSearch(record.batch, layout, lambda b: size_of(rerun.run(b)) > spike.limit)
        if (samples := search.find()) and len(samples) < layout.size:
            rest = EarlierStep(record.position, record.step, search.without(samples))
            usual = spike.recent[1] if spike.recent else 0
            # Where all samples have risen, taking out the largest also gets below the limit.
            if size_of(rerun.run_earlier(rest)) - usual <= _MOST_LEFT * (size - usual):
                calm = rest
            else:
                samples = None
    if calm is not None:
        if size_of(rerun.run_earlier(calm, ordinary := _Peaks(rerun.module))) > spike.limit:
            spiked = spiked._replace(is_in_weights=True)
        else:
            spiked = spiked._replace(leap=_first_leap(wild, ordinary))
    fault = spike_fault(record.position, spiked)
    return replace(fault, samples=samples, batch_size=layout.size if layout else None)


class _Peaks(OpMode):
    """Records each op's largest magnitude, under its site and how often that site has run."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.peaks: dict[tuple[Site, int], float] = {}
        self._visits: Counter[Site] = Counter()

    def on_op(self, call: OpCall) -> Any:
        op, site, result = call.op, call.site, call.run()
        if site.module is not None and not (is_view(op) or is_collective(op) or "empty" in site.op):
            outputs = [t for t in tensors_in(result)[:1] if is_inexact(t) and t.numel()]
            self._visits[site] += 1
            self.peaks[site, self._visits[site]] = max(map(_peak, outputs), default=0.0)
        return result


def _peak(tensor: Tensor) -> float:
    parts = (piece for piece in pieces(exact_values(tensor)) if piece.numel())
    return max((float(piece.abs().nan_to_num(0, 0).max()) for piece in parts), default=0.0)


def _first_leap(wild: _Peaks, calm: _Peaks) -> Leap | None:
    leaps = []
    usual = 0.0
    for key, peak in wild.peaks.items():
        # An op that only the wild run made is measured against the op before it.
        usual = calm.peaks.get(key, usual)
        if usual > 0:
            leaps.append(Leap(key[0], peak, usual))
    largest = max((peak / usual for _, peak, usual in leaps), default=0.0)
    threshold = max(_LEAST_LEAP, min(_CLEAR_LEAP, largest ** (1 / 3)))
    return next((leap for leap in leaps if leap.peak / leap.usual >= threshold), None)
