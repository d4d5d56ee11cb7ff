"""Compare an accelerator's gradient with the CPU's, which shows a kernel that is always wrong."""

import math
from dataclasses import replace
from time import monotonic
from typing import Any

import psutil

from lightning_guard.gradient import locate
from lightning_guard.gradient.causes import located
from lightning_guard.gradient.conditions import Conditions
from lightning_guard.gradient.ladder import Ladder
from lightning_guard.gradient.prober import OutOfMemory, ProbeFailed
from lightning_guard.gradient.verdict import Verdict, owner_of
from lightning_guard.runtime.torch_private import Op, TorchDispatchMode

_ON_DEVICE = Conditions(frozen=False)
_ON_CPU = Conditions(frozen=False, on_cpu=True)
_OPS_BETWEEN_MEMORY_CHECKS = 16
# Other kernels sum in another order in every op, not only where the batch is summed.
_OTHER_KERNELS = 5.0


class _Limits(TorchDispatchMode):
    """Ends a run on the CPU that is out of time, or has taken half of the free memory."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline
        self._least_free = psutil.virtual_memory().available / 2
        self._ops = 0

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._ops += 1
        if monotonic() > self._deadline:
            raise TimeoutError("out of time")
        is_due = self._ops % _OPS_BETWEEN_MEMORY_CHECKS == 0
        if is_due and psutil.virtual_memory().available < self._least_free:
            raise MemoryError
        return op(*args, **(kwargs or {}))


def with_cpu_reference(ladder: Ladder, verdict: Verdict, seconds: float) -> Verdict:
    """Return a `device_mismatch` if there is one, or else the verdict with what the CPU showed."""
    prober = ladder.prober
    if prober.device.type == "cpu" or not seconds or verdict.cause == "not_checked":
        return verdict
    weights = sum(parameter.nbytes for parameter in prober.step.module.parameters())
    if prober.together:
        outcome = "Not compared, because the step communicates with other ranks."
    elif 4 * weights > psutil.virtual_memory().available:
        outcome = "Not compared, because the model does not fit in memory."
    else:
        deadline = math.inf if verdict.is_alarm else monotonic() + seconds
        sizes = [verdict.size] if verdict.size else [row["size"] for row in verdict.table]
        agreeing, mismatch, obstacle = _compare(ladder, sizes, deadline)
        if mismatch is not None and _is_device_at_fault(ladder, verdict, mismatch):
            return _mismatch(ladder, mismatch, verdict)
        if mismatch is not None:
            outcome = "The fault shows on the CPU too, or comes from reduced precision."
        elif agreeing:
            outcome = f"The CPU gives the same gradient at batch size {agreeing}{obstacle}."
        else:
            outcome = f"Not compared{obstacle}."
    verdict.facts["CPU"] = outcome
    if verdict.passed:
        verdict.summary += f" {outcome.replace('Not compared', 'The CPU was not compared')}"
    return verdict


def _compare(ladder: Ladder, sizes: list[int], deadline: float) -> tuple[int, int | None, str]:
    """Return the largest size that agrees, the first that does not, and what stood in the way."""
    prober, agreeing, per_sample, obstacle = ladder.prober, 0, 0.0, ""
    out_of_time = "; more needs a larger `cpu_seconds`"
    for size in sizes:
        left = deadline - monotonic()
        if per_sample * size > left:
            return agreeing, None, out_of_time
        # Faulty kernels depend on the size, so save the time for the real one.
        if size < sizes[-1] and per_sample * sizes[-1] <= left < per_sample * (size + sizes[-1]):
            continue
        if ladder.attempt(range(size), _ON_DEVICE) is None:
            continue
        began = monotonic()
        try:
            prober.measure(range(size), _ON_CPU, _Limits(deadline))
        except OutOfMemory:
            return agreeing, None, "; more does not fit in memory"
        except ProbeFailed as error:
            return agreeing, None, out_of_time if monotonic() > deadline else f"; there, {error}"
        per_sample = (monotonic() - began) / size
        if not ladder.is_rounding(_differences(ladder, size).max() / _OTHER_KERNELS, size, _ON_CPU):
            if prober.measure(range(size), _ON_CPU).is_finite or len(sizes) == 1:
                return agreeing, size, obstacle
        else:
            agreeing = size
    return agreeing, None, obstacle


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
    facts = {
        "Worst": f"The gradient of {parameter} differs by {differences.max():.3g} of its norm."
    }
    if earlier.is_alarm:
        facts["Symptom"] = earlier.summary
    return Verdict(
        "device_mismatch",
        f"At batch size {size}, {prober.device.type} gives another gradient than the CPU.",
        size=size,
        site=site or earlier.site,
        module=owner_of(parameter),
        facts=facts,
        table=earlier.table,
    )
