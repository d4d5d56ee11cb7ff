"""The result of a check, and what we tell the user about each cause."""

from dataclasses import dataclass, field
from typing import Any

from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.findings.finding import Finding, GradientCause, Severity
from lightning_guard.findings.outputs import Position

PASSING = ("verified", "batch_coupled")
_NOTES = (*PASSING, "short_window", "not_checked")
# The other alarms have look-alikes that are intended.
_ERRORS = ("wrong_backward", "not_repeatable", "nonfinite", "device_mismatch", "rank_mismatch")

_HINTS: dict[str, str] = {
    "sum_reduction": (
        "Average over the batch here (`.mean()`, or `reduction='mean'`) and retune the learning "
        "rate; a sum that you divide by a count for the whole step looks the same, and "
        '`ignore=["sum_reduction"]` declares it.'
    ),
    "wrong_scale": (
        "Divide by the number of samples exactly once, so that repeating every sample leaves the "
        "loss as it is."
    ),
    "uneven_weighting": (
        "Sum the loss and divide by one count for the whole optimizer step, over all its batches "
        "and ranks, or average within each sample first."
    ),
    "sample_mixing": (
        "Check this op's dimensions and its operands' shapes; batch statistics written by hand "
        'look the same, and `ignore=["sample_mixing"]` declares them.'
    ),
    "wrong_backward": (
        "Correct the backward pass or hook, and test it with `torch.autograd.gradcheck` at this "
        "batch size, not only at a small one."
    ),
    "not_repeatable": (
        "Draw noise from torch or a seeded generator, and clear scratch memory before use; if this "
        "is a library's kernel, upgrade it or stay below this batch size."
    ),
    "nonfinite": (
        "Keep values from growing with the batch: add logarithms instead of multiplying, average "
        "instead of summing, and reduce in float32."
    ),
    "device_mismatch": (
        "Upgrade torch, or run this op on the CPU or at a size that agrees, and report the op and "
        "its shapes to PyTorch."
    ),
    "rank_mismatch": (
        "DDP averages only what was trainable when it wrapped the model: start with these "
        "parameters trainable and freeze them later (with `find_unused_parameters=True`), or give "
        "them a learning rate of zero."
    ),
}
PASS_A_SPLITTER = (
    "Pass `split_batch`, a function from a batch and a list of positions to a batch of those "
    "samples."
)
CALL_VERIFY = "Call `verify_gradients(model, batch, loss_fn)` on the loss itself instead."


@dataclass
class Verdict:
    """A finding without its time. It can be sent to another rank.

    Attributes:
        size: The smallest batch size that fails.
        may_retry: Another batch could give a better verdict.
        is_weighted: The samples count by tokens, class weights or the like.
        has_fixed_weights: The loss is made of means and sums, whose counts can be compared.
    """

    cause: GradientCause
    summary: str
    hint: str | None = None
    size: int | None = None
    site: Site | None = None
    module: str | None = None
    facts: dict[str, str] = field(default_factory=dict)
    table: list[dict[str, Any]] = field(default_factory=list)
    noise: NoiseEstimate | None = None
    rank: int | None = None
    may_retry: bool = False
    is_weighted: bool = False
    has_fixed_weights: bool = False

    @property
    def is_alarm(self) -> bool:
        return self.cause not in _NOTES

    @property
    def passed(self) -> bool:
        return self.cause in PASSING

    def finding(self, position: Position | None = None) -> Finding:
        severity: Severity = "error" if self.cause in _ERRORS else "warning"
        place = self.site.fields() if self.site else {}
        if place.get("module") is None and place.get("file") is None:
            place["module"] = self.module
        evidence = self.site.evidence() if self.site else {"facts": {}}
        evidence["facts"] |= self.facts
        evidence |= {"first_bad_size": self.size, "table": self.table}
        when: dict[str, Any] = dict(position or {})
        if self.rank is not None:
            when["rank"] = self.rank
        return Finding(
            check="gradient",
            severity=severity if self.is_alarm else "note",
            cause=self.cause,
            summary=self.summary,
            hint=self.hint or _HINTS.get(self.cause),
            evidence=evidence,
            **(place | when),
        )


def not_checked(reason: str, hint: str, *, may_retry: bool = False) -> Verdict:
    summary = f"The gradient was not checked: {reason.rstrip('.')}."
    return Verdict("not_checked", summary, hint, may_retry=may_retry)


def owner_of(parameter: str) -> str:
    """Return the path of the module that holds a parameter."""
    return parameter.rpartition(".")[0]
