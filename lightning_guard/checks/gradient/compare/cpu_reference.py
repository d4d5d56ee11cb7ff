"""Compare an accelerator's gradient with the CPU's, which shows a kernel that is always wrong."""

from dataclasses import replace
from time import monotonic
from typing import Any

from lightning_guard.checks.gradient.compare.batch_sizes import Ladder
from lightning_guard.checks.gradient.explain import locate
from lightning_guard.checks.gradient.explain.classify import located
from lightning_guard.checks.gradient.probe.conditions import Conditions
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import Verdict, owner_of
from lightning_guard.compat.limits import free_memory
from lightning_guard.engine.refusals import OutOfMemory, OutOfTime, OverBudget

_ON_DEVICE = Conditions(frozen=False)
_ON_CPU = Conditions(frozen=False, on_cpu=True)
# Other kernels sum in another order in every op, not only where the batch is summed.
_OTHER_KERNELS = 5.0
_OUT_OF_TIME = "; more needs a larger `cpu_seconds`"


def with_cpu_reference(ladder: Ladder, verdict: Verdict, seconds: float) -> Verdict:
    """Return a `device_mismatch` if there is one, or else the verdict with what the CPU showed."""
    prober = ladder.prober
    if prober.device.type == "cpu" or not seconds or verdict.cause == "not_checked":
        return verdict
    weights = sum(parameter.nbytes for parameter in prober.step.module.parameters())
    if prober.together:
        outcome = "Not compared, because the step communicates with other ranks."
    elif kernel := prober.sandbox.unknown_kernel:  # it may take host memory for the device's
        outcome = f"Not compared, because the step runs code outside torch ({kernel})."
    elif 4 * weights > free_memory():
        outcome = "Not compared, because the model does not fit in memory."
    else:
        sizes = [verdict.size] if verdict.size else [row["size"] for row in verdict.table]
        with prober.sandbox.budget.limited_to(seconds) as deadline:
            agreeing, mismatch, obstacle = _compare(ladder, sizes, deadline)
        try:
            with prober.sandbox.budget.limited_to(seconds):
                if mismatch is not None and _is_device_at_fault(ladder, verdict, mismatch):
                    return _mismatch(ladder, mismatch, verdict)
        except OverBudget:
            mismatch, agreeing, obstacle = None, 0, _OUT_OF_TIME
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
    prober, agreeing, per_sample = ladder.prober, 0, 0.0
    try:
        for size in sizes:
            left = deadline - monotonic()
            if per_sample * size > left:
                return agreeing, None, _OUT_OF_TIME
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
                return agreeing, size, ""
    except OutOfMemory:
        return agreeing, None, "; more does not fit in memory"
    except OutOfTime:
        return agreeing, None, _OUT_OF_TIME
    except ProbeFailed as error:
        return agreeing, None, f"; there, {error}"
    return agreeing, None, ""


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
