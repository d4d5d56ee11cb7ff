"""Compare an accelerator's gradient with the CPU's, which shows a kernel that is always wrong."""

from dataclasses import replace
from time import monotonic

from lightning_guard.checks.gradient.compare.batch_sizes import BatchSizeSweep
from lightning_guard.checks.gradient.compare.projection import Sketch
from lightning_guard.checks.gradient.explain.locate import device_site, located
from lightning_guard.checks.gradient.probe.conditions import ON_CPU, UNFROZEN
from lightning_guard.checks.gradient.probe.prober import ProbeFailed
from lightning_guard.checks.gradient.verdict import GradientVerdict
from lightning_guard.compat.limits import free_memory
from lightning_guard.engine.refusals import OutOfMemory, OutOfTime, OverBudget

# Other kernels sum in another order in every op, not only where the batch is summed.
_OTHER_KERNELS = 5.0
_NO_TIME = "; more needs a larger `cpu_seconds`"
_COPIES_OF_WEIGHTS = 4
"""The CPU needs the weights and their gradients, and as much again to work in."""


def with_cpu_reference(
    sweep: BatchSizeSweep, verdict: GradientVerdict, seconds: float
) -> GradientVerdict:
    """Return a `device_mismatch` if there is one, or else the verdict with what the CPU showed."""
    prober = sweep.prober
    if prober.device.type == "cpu" or not seconds or verdict.cause == "not_checked":
        return verdict
    weights = sum(parameter.nbytes for parameter in prober.step.module.parameters())
    if prober.together:
        return _noted(verdict, 0, ", because the step communicates with other ranks")
    if kernel := prober.sandbox.unknown_kernel:  # it may take the CPU's memory for the device's
        return _noted(verdict, 0, f", because the step runs code outside torch ({kernel})")
    if _COPIES_OF_WEIGHTS * weights > free_memory():
        return _noted(verdict, 0, ", because the model does not fit in memory")
    sizes = sorted({sweep.smallest, *(row["size"] for row in verdict.table)})
    with prober.sandbox.budget.limited_to(seconds):
        result = _compare(sweep, [verdict.size] if verdict.size else sizes)
    if isinstance(result, tuple):
        return _noted(verdict, *result)
    try:
        with prober.sandbox.budget.limited_to(seconds):
            if _is_device_at_fault(sweep, result):
                return _mismatch(sweep, result, verdict)
    except OverBudget:
        return _noted(verdict, 0, _NO_TIME)
    shared = "The fault shows on the CPU too, or comes from reduced precision."
    return replace(verdict, facts=verdict.facts | {"CPU": shared}, on_cpu=shared * verdict.passed)


def _noted(verdict: GradientVerdict, agreeing_size: int, obstacle: str) -> GradientVerdict:
    fact, sentence = f"Not compared{obstacle}.", f"The CPU was not compared{obstacle}."
    if agreeing_size:
        fact = sentence = (
            f"The CPU gives the same gradient at batch size {agreeing_size}{obstacle}."
        )
    return replace(verdict, facts=verdict.facts | {"CPU": fact}, on_cpu=sentence * verdict.passed)


def _compare(sweep: BatchSizeSweep, sizes: list[int]) -> tuple[int, str] | int:
    """Return the first size that disagrees, or else how far the CPU agreed and why no further.

    The small sizes show how long the CPU would take for the larger ones.
    """
    prober, agreeing, per_sample = sweep.prober, 0, 0.0
    try:
        for size in sizes:
            left = prober.sandbox.budget.deadline - monotonic()
            if per_sample * size > left:
                return agreeing, _NO_TIME
            # Faulty kernels depend on the size, so save the time for the real one.
            needed = per_sample * sizes[-1]
            if size < sizes[-1] and needed <= left < needed + per_sample * size:
                continue
            if sweep.attempt(range(size), UNFROZEN) is None:
                continue
            began = monotonic()
            is_finite = prober.measure(range(size), ON_CPU).is_finite
            per_sample = (monotonic() - began) / size
            if sweep.is_rounding(_differences(sweep, size).max() / _OTHER_KERNELS, size, ON_CPU):
                agreeing = size
            elif is_finite or len(sizes) == 1:
                return size
    except OutOfMemory:
        return agreeing, "; more does not fit in memory"
    except OutOfTime:
        return agreeing, _NO_TIME
    except ProbeFailed as error:
        return agreeing, f"; there, {error}"
    return agreeing, ""


def _differences(sweep: BatchSizeSweep, size: int) -> Sketch:
    ours, theirs = (sweep.prober.measure(range(size), c) for c in (UNFROZEN, ON_CPU))
    return sweep.rounding.differences(ours.sketch, theirs.sketch)


def _is_device_at_fault(sweep: BatchSizeSweep, size: int) -> bool:
    """Say whether the CPU is sound here, and had no advantage: autocast does not apply to it."""
    first, second = (sweep.attempt(range(size), ON_CPU, repeat=n) for n in (0, 1))
    is_finite = sweep.prober.measure(range(size), UNFROZEN).is_finite
    if not (first and second) or (not is_finite and sweep.prober.traits.float16_scale):
        return False
    return sweep.rounding.difference(first.sketch, second.sketch) <= sweep.rounding.gradients


def _mismatch(sweep: BatchSizeSweep, size: int, earlier: GradientVerdict) -> GradientVerdict:
    prober, differences = sweep.prober, _differences(sweep, size)
    parameter = prober.sketcher.names[int(differences.argmax())]
    site = located(lambda: device_site(prober, size, parameter))
    verdict = GradientVerdict(
        "device_mismatch",
        f"At batch size {size}, {prober.device.type} gives another gradient than the CPU.",
        site=site or earlier.site,
        facts={"Symptom": earlier.summary} if earlier.is_alarm else {},
        table=earlier.table,
    )
    return verdict.at(size, parameter, differences.max())
