"""What the gradient check has concluded about one batch or one update."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_guard.checks.gradient.compare.batch_sizes import NoiseEstimate
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.findings.finding import Finding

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
PASSING = ("verified", "batch_coupled")
# The other alarms are only warnings, because some intended designs look the same.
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
        "Pass `Guard(exact_accumulation=True)` or add `ExactAccumulation()` to the callbacks. The "
        'step must return `{"loss": loss, "count": n}`, with the count that the loss is the mean '
        "over. In manual optimization or your own loop, sum the loss and divide by one count for "
        'the whole update, with `ignore=["sum_reduction"]`.'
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
        "parameters trainable and freeze them later (with `find_unused_parameters=True`)."
    ),
}
USE_A_SPLITTER = (
    "Pass `split_batch`, a function from a batch and a list of positions to a batch of those "
    "samples."
)


@dataclass
class GradientVerdict(Diagnosis):
    """A diagnosis, with what further tests need to know. Its cause gives the severity and the hint.

    Attributes:
        kind: How the samples depend on each other. Noise or a design can explain some kinds.
        may_retry: Another batch could give a better verdict.
        size: The smallest batch size that fails, and `parameter` the one that shows it best.
        is_weighted: The samples count by tokens, class weights or the like.
        has_fixed_weights: The loss is made of means and sums, whose counts can be compared.
        is_single: The batch has one sample.
        also_tested: What a pass covers beyond its batch; `left_out` is what it does not.
        on_cpu: How the comparison with the CPU went, for a pass.
        how_to_check: What to change so that `verify_gradients` can give a verdict.
    """

    kind: Literal["by_position", "scaled", "mixed", "made_up", "paired"] | None = None
    may_retry: bool = False
    size: int | None = None
    parameter: str | None = None
    module: str | None = None
    table: list[dict[str, Any]] = field(default_factory=list)
    noise: NoiseEstimate | None = None
    is_weighted: bool = False
    has_fixed_weights: bool = False
    is_single: bool = False
    also_tested: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    on_cpu: str = ""
    how_to_check: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hint = self.hint or _HINTS.get(self.cause)
        self.is_routine |= self.cause == "verified"
        if self.cause in (*PASSING, *_ERRORS):
            self.severity = "note" if self.cause in PASSING else "error"

    @property
    def key(self) -> Hashable:
        place = self.site.fields().values() if self.site else [self.module]
        return self.cause, self.is_alarm, *place

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"

    @property
    def passed(self) -> bool:
        return not self.is_alarm and self.cause not in ("not_checked", "short_window")

    @property
    def is_in_custom_backward(self) -> bool:
        return self.site is not None and self.site.is_custom_backward

    def at(self, size: int, parameter: str, error: float | None = None) -> "GradientVerdict":
        """Add the failing size, and the parameter that shows it best by this share of its norm."""
        facts, gradient = self.facts, f"gradient of {parameter}"
        if self.cause in ("not_repeatable", "device_mismatch") and error is not None:
            facts = {"Worst": f"The {gradient} differs by {error:.3g} of its norm."} | facts
        elif error is not None:
            gap = f"misses the mean of its parts by {error:.3g} of their norm"
            facts = facts | {"Worst": f"At batch size {size}, the {gradient} {gap}."}
        return replace(
            self, size=size, parameter=parameter, module=owner_of(parameter), facts=facts
        )

    def to_finding(self, check: str) -> Finding:
        finding, sentences = super().to_finding(check), [self.summary]
        if self.cause in PASSING:
            topics = {"Also tested": self.also_tested, "Left out": self.left_out}
            sentences += [f"{label}: {'; '.join(each)}." for label, each in topics.items() if each]
        return replace(
            finding,
            summary=" ".join(filter(None, [*sentences, self.on_cpu])),
            module=self.module if finding.module is None and not finding.file else finding.module,
            evidence=finding.evidence | {"first_bad_size": self.size, "table": self.table},
        )


def unchecked(
    why: str,
    hint: str | None = None,
    *,
    how: str = "with a `loss_fn` that does nothing but compute the loss",
    may_retry: bool = False,
    site: Site | None = None,
) -> GradientVerdict:
    """Return a note. Without a `hint`, it says `how` the user can have the gradient checked."""
    summary = f"The gradient was not checked: {why.rstrip('.')}."
    verdict = GradientVerdict("not_checked", summary, hint, site=site, may_retry=may_retry)
    if hint is None:
        verdict.hint, verdict.how_to_check = f"Call `verify_gradients` {how}.", how
    return verdict


def coupled(how: str, site: Site | None) -> GradientVerdict:
    """Return the pass for a step whose samples depend on each other by design."""
    summary = f"The gradient is repeatable and finite; {how}, so it is no mean of its parts."
    return GradientVerdict("batch_coupled", summary, site=site)


def owner_of(parameter: str) -> str:
    """Return the path of the module that holds a parameter."""
    return parameter.rpartition(".")[0]
