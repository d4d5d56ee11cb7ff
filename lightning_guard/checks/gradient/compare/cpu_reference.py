"""Compare an accelerator's gradient with the CPU's, which shows a kernel that is always wrong."""

from dataclasses import replace
from time import monotonic
from typing import Any

from lightning_guard.checks.gradient import messages
from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.explain import locate
from lightning_guard.checks.gradient.explain.classify import located
from lightning_guard.checks.gradient.probe.conditions import Conditions
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import CpuComparison, Verdict
from lightning_guard.compat.limits import free_memory
from lightning_guard.engine.refusals import OutOfMemory, OutOfTime, OverBudget

_ON_DEVICE = Conditions(frozen=False)
_ON_CPU = Conditions(frozen=False, on_cpu=True)
# Other kernels sum in another order in every op, not only where the batch is summed.
_OTHER_KERNELS = 5.0
_COPIES_OF_WEIGHTS = 4
"""The CPU needs the weights and their gradients, and as much again to work in."""


def with_cpu_reference(ladder: Ladder, verdict: Verdict, seconds: float) -> Verdict:
    """Return a `device_mismatch` if there is one, or else the verdict with what the CPU showed."""
    prober = ladder.prober
    if prober.device.type == "cpu" or not seconds or verdict.cause == "not_checked":
        return verdict
    weights = sum(parameter.nbytes for parameter in prober.step.module.parameters())
    if prober.together:
        return replace(verdict, cpu=CpuComparison(obstacle="collectives"))
    if kernel := prober.sandbox.unknown_kernel:  # it may take the CPU's memory for the device's
        return replace(verdict, cpu=CpuComparison(obstacle="kernel", detail=kernel))
    if _COPIES_OF_WEIGHTS * weights > free_memory():
        return replace(verdict, cpu=CpuComparison(obstacle="model"))
    # One sample shows how long the CPU would take for more.
    sizes = (
        [verdict.size]
        if verdict.size
        else sorted({ladder.smallest, *(r["size"] for r in verdict.table)})
    )
    with prober.sandbox.budget.limited_to(seconds) as deadline:
        result = _compare(ladder, sizes, deadline)
    if isinstance(result, CpuComparison):
        return replace(verdict, cpu=result)
    try:
        with prober.sandbox.budget.limited_to(seconds):
            if _is_device_at_fault(ladder, verdict, result):
                return _mismatch(ladder, result, verdict)
    except OverBudget:
        return replace(verdict, cpu=CpuComparison(obstacle="time"))
    return replace(verdict, cpu=CpuComparison(shares_fault=True))


def _compare(ladder: Ladder, sizes: list[int], deadline: float) -> CpuComparison | int:
    """Return the first size that disagrees, or else how far the CPU agreed."""
    prober, agreeing, per_sample = ladder.prober, 0, 0.0
    try:
        for size in sizes:
            left = deadline - monotonic()
            if per_sample * size > left:
                return CpuComparison(agreeing, "time")
            # Faulty kernels depend on the size, so save the time for the real one.
            needed = per_sample * sizes[-1]
            if size < sizes[-1] and needed <= left < needed + per_sample * size:
                continue
            if ladder.attempt(range(size), _ON_DEVICE) is None:
                continue
            began = monotonic()
            is_finite = prober.measure(range(size), _ON_CPU).is_finite
            per_sample = (monotonic() - began) / size
            if ladder.is_rounding(_differences(ladder, size).max() / _OTHER_KERNELS, size, _ON_CPU):
                agreeing = size
            elif is_finite or len(sizes) == 1:
                return size
    except OutOfMemory:
        return CpuComparison(agreeing, "memory")
    except OutOfTime:
        return CpuComparison(agreeing, "time")
    except ProbeFailed as error:
        return CpuComparison(agreeing, "error", str(error))
    return CpuComparison(agreeing)


def _differences(ladder: Ladder, size: int) -> Any:
    ours, theirs = (ladder.prober.measure(range(size), c) for c in (_ON_DEVICE, _ON_CPU))
    return ladder.rounding.differences(ours.sketch, theirs.sketch)


def _is_device_at_fault(ladder: Ladder, verdict: Verdict, size: int) -> bool:
    """Say whether the CPU is sound here, and had no advantage: autocast does not apply to it."""
    first, second = (ladder.attempt(range(size), replace(_ON_CPU, repeat=n)) for n in (0, 1))
    is_finite = ladder.prober.measure(range(size), _ON_DEVICE).is_finite
    if not (first and second) or (not is_finite and ladder.prober.traits.float16_scale):
        return False
    return ladder.rounding.difference(first.sketch, second.sketch) <= ladder.rounding.gradients


def _mismatch(ladder: Ladder, size: int, earlier: Verdict) -> Verdict:
    prober, differences = ladder.prober, _differences(ladder, size)
    parameter = prober.sketcher.names[int(differences.argmax())]
    site = located(lambda: locate.device_site(prober, size, _ON_DEVICE, _ON_CPU, parameter))
    verdict = messages.DEVICE_DIFFERS(site or earlier.site, device=prober.device.type)
    verdict.table, verdict.symptom = earlier.table, earlier if earlier.is_alarm else None
    return verdict.at(size, parameter, differences.max())
