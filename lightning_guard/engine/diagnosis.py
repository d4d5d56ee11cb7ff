"""What a rule concludes, before the runner makes a finding of it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.parameter_set import ParameterSet
from lightning_guard.findings.fields import Position, Severity
from lightning_guard.findings.finding import Finding


@dataclass
class Diagnosis:
    """A cause, in the words that the user will read. It is picklable, to travel between ranks.

    Attributes:
        cause: The name by which `ignore` knows it. A "not_checked" is always a note. A "resolved"
            withdraws the finding that has the same `key`.
        summary: What is wrong, in a sentence or two.
        hint: What to do about it.
        reason: Tells apart the ways in which one cause comes about. Every rule gives one.
        site: The op and the line at fault.
        parameters: The weights concerned. They print as the subject of a sentence. A repeat is
            reported if it concerns further ones.
        facts: Further lines of the report, by their labels.
        evidence: Values for programs to read.
        fields: Further fields of the `Finding`, such as `module` or `samples`.
        position: When it happened. By default that is now.
        identity: Replaces the cause, the reason and the line as what makes a repeat.
        is_routine: It says only that all is as usual. A Guard's closing line speaks for it.
    """

    cause: str
    summary: str
    hint: str | None = None
    reason: str | None = None
    severity: Severity = "warning"
    site: Site | None = None
    parameters: ParameterSet | None = None
    facts: dict[str, str] = field(default_factory=dict)
    evidence: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    position: Position | None = None
    identity: Hashable = None
    is_routine: bool = False

    def __post_init__(self) -> None:
        if self.cause in ("not_checked", "resolved"):
            self.severity = "note"

    @property
    def key(self) -> Hashable:
        """What two sightings of one problem have in common."""
        line = (self.site.file, self.site.line) if self.site else None
        return self.identity or (self.cause, self.reason, line)

    @property
    def parameter_names(self) -> set[str]:
        return set(self.parameters.names if self.parameters else ())

    def to_finding(self, check: str) -> Finding:
        evidence = self.site.evidence() if self.site else {"facts": {}}
        facts = evidence["facts"] | self.facts
        if self.reason:
            evidence["reason"] = self.reason
        if self.parameters is not None:
            evidence |= self.parameters.evidence()
            facts |= self.parameters.facts()
        return Finding(
            check=check,
            severity=self.severity,
            cause=self.cause,
            summary=self.summary,
            hint=self.hint,
            evidence=evidence | self.evidence | {"facts": facts},
            **{**(self.position or {}), **(self.site.fields() if self.site else {}), **self.fields},
        )
