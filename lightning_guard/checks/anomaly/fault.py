"""What the cheap test of a step has seen, and the diagnosis that follows from it."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_guard.checks.anomaly.hints import hint_for
from lightning_guard.engine.batches.dataset_rows import Rows
from lightning_guard.engine.diagnosis import Diagnosis
from lightning_guard.findings.fields import Position, Severity, Stage, utc_now
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.render import listed

Action = Literal["raise", "stop", "skip", "rollback", "warn"]
_MOST_NAMED = 3


@dataclass(frozen=True, eq=False)
class Symptom:
    """What the cheap test saw.

    Attributes:
        results: The bad buffers, or the bad outputs of an evaluation step.
        removed: The gradients that were bad after the backward pass, and are not any more.
    """

    loss: bool = False
    gradients: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.loss or self.gradients or self.results or self.removed)

    def __or__(self, other: "Symptom") -> "Symptom":
        return Symptom(
            self.loss or other.loss,
            list(dict.fromkeys(self.gradients + other.gradients)),
            list(dict.fromkeys(self.results + other.results)),
            list(dict.fromkeys(self.removed + other.removed)),
        )

    @property
    def stage(self) -> Stage:
        return "forward" if self.loss or self.results else "backward"

    @property
    def is_removed(self) -> bool:
        """Whether the user's code has taken the bad values out before they could do harm."""
        return bool(self.removed) and not (self.gradients or self.results)

    @property
    def subject(self) -> str:
        """What was not finite, as the beginning of a sentence."""
        if self.loss:
            return "The loss"
        if not self.results:
            return f"The gradient of {(self.gradients or self.removed)[-1]}"
        return re.sub("^the ", "The ", self.results[0])


NO_SYMPTOM = Symptom()


@dataclass(kw_only=True)
class Fault(Diagnosis):
    """What went wrong with one batch, with what the policy and the remedies need to know of it.

    Attributes:
        action: What the policy has decided to do about it.
        place: The name of the tensor that was bad: a batch's member, a parameter or a buffer.
        origin: The kind of place where a rerun saw the value arise, if it did.
        may_be_from_weights: The op at fault got values from the weights, and the data is ordinary.
        is_from_data: The bad value depends on the batch alone, whatever the weights are.
        follows_data: Replacing the samples removes the fault.
        is_handled: The step saw the value itself, and returned nothing or a placeholder.
        harms_model: The weights are at fault, although the value arose in forward or backward.
        sound_at: For bad state, the last step after which it was finite.
        began_at: The last global step before the trouble, if that was not this one.
        episode: For a divergence, the step where it began and whether it has reached NaN.
    """

    position: Position
    stage: Stage
    severity: Severity = "error"
    action: Action = "warn"
    place: str | None = None
    origin: str | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    rows: Rows | None = None
    may_be_from_weights: bool = False
    is_from_data: bool = False
    follows_data: bool = True
    is_handled: bool = False
    harms_model: bool = False
    sound_at: Position | None = None
    began_at: int | None = None
    episode: tuple[int, bool] | tuple[()] = ()
    time: str = field(default_factory=utc_now)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.hint = self.hint or hint_for(self.cause)

    @classmethod
    def not_rerun(cls, position: Position, symptom: Symptom, reason: str) -> "Fault":
        facts = {}
        if not symptom.loss and symptom.gradients:
            facts["Clean"] = "The loss was finite."
            facts["Affected"] = f"The gradients of {listed(symptom.gradients[::-1], 4)}."
        return cls(
            "unknown",
            f"{symptom.subject} is NaN or Inf, and the step could not be rerun: {reason}.",
            facts=facts,
            evidence={"not_rerun": reason},
            position=position,
            stage=symptom.stage,
        )

    @property
    def was_rerun(self) -> bool:
        return "not_rerun" not in self.evidence

    @property
    def is_in_state(self) -> bool:
        """Whether the model itself has been harmed, so that dropping the batch is not enough."""
        return self.harms_model or self.stage in ("optimizer", "state")

    @property
    def key(self) -> str:
        """What two sightings of one fault have in common. Checkpoints hold it."""
        place = re.sub(r"\[\d+\](?=.)", "[]", self.place or "")
        where = self.site.fields() if self.site else self.fields
        parts = [self.position.get("phase"), self.cause, self.stage]
        parts += [*map(where.get, ("op", "file", "line", "module")), place]
        return "|".join(map(str, [*parts, *self.episode, *["handled"] * self.is_handled]))

    @property
    def label(self) -> str:
        """The fault's name in the summary at the end of a run."""
        if self.episode:
            return f"divergence since global step {self.episode[0]}"
        if self.site and self.site.file:
            return f"{self.cause} at {self.site.file}:{self.site.line}"
        module = self.site.module if self.site else self.fields.get("module")
        return f"{self.cause} in {self.place or module or self.position['phase']}"

    def with_fact(self, label: str, text: str, **evidence: Any) -> "Fault":
        return replace(self, facts=self.facts | {label: text}, evidence=self.evidence | evidence)

    def as_error(self, label: str, text: str, action: Action = "raise") -> "Fault":
        """Decide on an action, with a line of the report that says why."""
        return replace(self.with_fact(label, text), severity="error", action=action)

    def as_warning(self, label: str, text: str, action: Action = "warn") -> "Fault":
        return replace(self.with_fact(label, text), severity="warning", action=action)

    def with_rows(self, rows: Rows | None, names: dict[str, list[int | str]]) -> "Fault":
        """Add the samples' rows in the dataset, and what the batch calls them."""
        facts, evidence = {}, dict[str, Any](sample_identifiers=names or None)
        if names:
            shown = list(names.items())[:_MOST_NAMED]
            facts["Named"] = "; ".join(f"{at} = {listed(each, _MOST_NAMED)}" for at, each in shown)
        if rows:
            facts["Rows"] = f"Dataset index {listed(rows.indices)}"
            if rows.underlying:
                facts["Rows"] += f" (index {listed(rows.underlying)} in the full dataset)"
            if rows.of_batch is not None:
                facts["Rows"] += ", if your collate_fn keeps the samples in order"
            evidence["dataset_indices"] = rows.indices
            evidence["batch_dataset_indices"] = rows.of_batch
            evidence["underlying_dataset_indices"] = rows.underlying
        evidence = self.evidence | _given(evidence)
        return replace(self, rows=rows, facts=facts | self.facts, evidence=evidence)

    def to_finding(self, check: str) -> Finding:
        finding = super().to_finding(check)
        optional = {
            "place": self.place,
            "batch_size": self.batch_size,
            "follows_data": None if self.follows_data else False,
            "handled_by_step": self.is_handled or None,
        }
        evidence = finding.evidence | _given(optional)
        return replace(
            finding, stage=self.stage, samples=self.samples, time=self.time, evidence=evidence
        )


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
