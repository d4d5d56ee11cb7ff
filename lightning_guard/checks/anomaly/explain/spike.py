"""Locate a spike: compare the size of every op's result with a calm run of the same step."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_guard.checks.anomaly.detect.spikes import Spike
from lightning_guard.checks.anomaly.explain.observer import Outcome
from lightning_guard.checks.anomaly.messages import anomaly
from lightning_guard.compat.tensors import Op, TorchDispatchMode, is_collective, tensors_in
from lightning_guard.engine.batches.bisect import SampleSearch, sample_layout
from lightning_guard.engine.ops.source_location import Site, SiteFinder
from lightning_guard.engine.rerun.rerun import Reenactment
from lightning_guard.engine.tensors.finite import exact_values, is_inexact, pieces
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.outputs import Position

_LEAST_LEAP, _CLEAR_LEAP = 3.0, 30.0


def describe_spike(position: Position, spike: Spike, layer_norms: dict[str, float]) -> Finding:
    """Say what is known without a rerun."""
    summary = f"The {spike.quantity} is {spike.value:.3g}: finite, but close to overflowing."
    if spike.recent:
        recent = "it was recently between {:.3g} and {:.3g}".format(*spike.recent)
        summary = f"The {spike.quantity} leapt to {spike.value:.3g}; {recent}."
    evidence: dict[str, Any] = spike._asdict() | {"facts": {}}
    module = None
    if layer_norms:
        name = max(layer_norms, key=layer_norms.__getitem__)
        module = name.rpartition(".")[0]
        evidence["facts"]["Largest"] = f"The gradient of {name}, with norm {layer_norms[name]:.3g}."
    stage = "forward" if spike.quantity == "loss" else "backward"
    fields = {"severity": "warning", "stage": stage, "module": module, "evidence": evidence}
    return anomaly(position, "spike", summary, **fields)


def locate_spike(
    reenactment: Reenactment,
    finding: Finding,
    spike: Spike,
    calm_arguments: tuple[Any, ...] | None,
    loader_size: int | None,
) -> Finding:
    """Add the samples that carry a spike and the op where it starts.

    Args:
        calm_arguments: Those of an earlier, ordinary step.
    """

    def size_of(outcome: Outcome) -> float:
        values = outcome.losses if spike.quantity == "loss" else outcome.gradient_norms
        return max(values, default=-math.inf)

    def spikes(outcome: Outcome) -> bool:
        return size_of(outcome) > spike.limit

    wild = _Peaks(reenactment.module)
    outcome = reenactment.run(mode=wild)
    if not spikes(outcome):
        return finding
    evidence: dict[str, Any] = finding.evidence | {"on_rerun": size_of(outcome)}
    batch = reenactment.record.batch
    if layout := sample_layout(batch, loader_size):
        search = SampleSearch(batch, layout, lambda other: spikes(reenactment.run(other)))
        samples = search.find()
        finding, evidence["batch_size"] = replace(finding, samples=samples), layout.size
        if samples and len(samples) < layout.size:
            calm_arguments = (search.without(samples),)
    if calm_arguments is None:
        return replace(finding, evidence=evidence)
    calm = _Peaks(reenactment.module)
    if spikes(reenactment.run(*calm_arguments, mode=calm)):
        evidence["facts"]["Verdict"] = "An earlier batch spikes now too: the weights are at fault."
    elif start := _first_leap(wild, calm):
        site, peak, usual = start
        starts = f"This op's result reaches {peak:.3g}, against {usual:.3g} on ordinary samples."
        located = site.evidence()
        evidence |= located | {"facts": {"Start": starts} | located["facts"] | evidence["facts"]}
        finding = replace(
            finding, stage="backward" if site.backward else "forward", **site.fields()
        )
    return replace(finding, evidence=evidence)


class _Peaks(TorchDispatchMode):
    """Records each op's largest magnitude, under its site and how often that site has run."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.peaks: dict[tuple[Site, int], float] = {}
        self._find_site = SiteFinder(module)
        self._visits: Counter[Site] = Counter()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        site = self._find_site(op)
        result = op(*args, **(kwargs or {}))
        if site.module is not None and not (op.is_view or is_collective(op) or "empty" in site.op):
            outputs = [t for t in tensors_in(result)[:1] if is_inexact(t) and t.numel()]
            self._visits[site] += 1
            self.peaks[site, self._visits[site]] = max(map(_peak, outputs), default=0.0)
        return result


def _peak(tensor: Tensor) -> float:
    parts = (piece for piece in pieces(exact_values(tensor)) if piece.numel())
    return max((float(piece.abs().nan_to_num(0, 0).max()) for piece in parts), default=0.0)


def _first_leap(wild: _Peaks, calm: _Peaks) -> tuple[Site, float, float] | None:
    leaps = []
    usual = 0.0
    for key, peak in wild.peaks.items():
        # An op that only the wild run made is measured against the op before it.
        usual = calm.peaks.get(key, usual)
        if usual > 0:
            leaps.append((key[0], peak, usual))
    largest = max((peak / usual for _, peak, usual in leaps), default=0.0)
    threshold = max(_LEAST_LEAP, min(_CLEAR_LEAP, largest ** (1 / 3)))
    return next((leap for leap in leaps if leap[1] / leap[2] >= threshold), None)
