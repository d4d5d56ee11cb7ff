"""The result of a check, before it is put into words. It is picklable, to travel between ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.engine.ops.source_location import Site

GradientCause = Literal[
    "sum_reduction",
    "wrong_scale",
    "uneven_weighting",
    "sample_mixing",
    "wrong_backward",
    "not_repeatable",
    "nonfinite",
    "device_mismatch",
    "rank_mismatch",
    "verified",
    "batch_coupled",
    "short_window",
    "not_checked",
]
Topic = Literal["counts", "later_counts", "update", "ranks", "noise", "compiled", "one_sample"]

PASSING = ("verified", "batch_coupled")
_NOTES = (*PASSING, "not_checked")


class Reason(NamedTuple):
    """One of the ways to reach a cause. `messages.py` lists them, each with its sentences.

    Attributes:
        facts: Like `summary` and `hint`, templates for a verdict's `values`.
        may_retry: Another batch could give a better verdict.
        is_note: Although its cause is an alarm's, it is too slight for one.
    """

    cause: GradientCause
    summary: str
    hint: str | None = None
    facts: Mapping[str, str] = {}
    may_retry: bool = False
    is_note: bool = False

    def __call__(self, site: Site | None = None, **values: Any) -> "Verdict":
        return Verdict(self, values, site)


class Worst(NamedTuple):
    """The parameter whose gradient is furthest off, by this share of its norm."""

    parameter: str
    error: float


class CpuComparison(NamedTuple):
    """How far the CPU agreed, and what kept the comparison from going on."""

    agreeing_size: int = 0
    obstacle: Literal["collectives", "kernel", "model", "time", "memory", "error"] | None = None
    detail: str = ""
    shares_fault: bool = False


@dataclass
class Verdict:
    """What one check concluded.

    Attributes:
        size: The smallest batch size that fails.
        symptom: The verdict that a `device_mismatch` explains.
        is_weighted: The samples count by tokens, class weights or the like.
        has_fixed_weights: The loss is made of means and sums, whose counts can be compared.
        is_single: The batch has one sample.
        also_tested: What a pass covers beyond its batch; `left_out` is what it does not.
    """

    reason: Reason
    values: dict[str, Any]
    site: Site | None = None
    size: int | None = None
    module: str | None = None
    worst: Worst | None = None
    cpu: CpuComparison | None = None
    symptom: "Verdict | None" = None
    table: list[dict[str, Any]] = field(default_factory=list)
    noise: NoiseEstimate | None = None
    rank: int | None = None
    is_weighted: bool = False
    has_fixed_weights: bool = False
    is_single: bool = False
    also_tested: list[Topic] = field(default_factory=list)
    left_out: list[Topic] = field(default_factory=list)

    @property
    def cause(self) -> GradientCause:
        return self.reason.cause

    @property
    def is_alarm(self) -> bool:
        return self.cause not in _NOTES and not self.reason.is_note

    @property
    def passed(self) -> bool:
        return self.cause in PASSING or (self.reason.is_note and self.cause != "short_window")

    def at(self, size: int, parameter: str, error: float | None = None) -> "Verdict":
        """Add the failing size, and the parameter that shows it best."""
        worst = None if error is None else Worst(parameter, float(error))
        return replace(self, size=size, module=owner_of(parameter), worst=worst)


def owner_of(parameter: str) -> str:
    """Return the path of the module that holds a parameter."""
    return parameter.rpartition(".")[0]
