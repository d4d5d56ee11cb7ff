"""The base of every check."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

from lightning_guard.engine.events import Listener
from lightning_guard.findings.finding import Finding
from lightning_guard.findings.store import NewerFormatError, from_record, to_line, to_record

STATE_VERSION = 1
MOST_FINDINGS_SAVED = 200
"""A checkpoint keeps the earliest and the latest, and alarms before notes."""

Reaction = Literal["raise", "stop", "warn"]


class Check:
    """A check is some options, the monitors that observe a run, and the rules that judge it.

    Its options and findings outlive a run, and travel in checkpoints. A subclass makes its private
    attributes in `_reset`, so that a copy can leave them out.

    Attributes:
        rules: The package that holds its rules. Without one, its monitors diagnose by themselves.
        default_evidence: What all of its findings have in `evidence`, unless a diagnosis differs.
    """

    check: ClassVar[str]
    causes: ClassVar[tuple[str, ...]]
    rules: ClassVar[str | None] = None
    default_evidence: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, *, on_finding: str, ignore: Iterable[str]) -> None:
        self.on_finding = on_finding
        self.ignore = tuple(ignore)
        self._reset()

    @property
    def findings(self) -> list[Finding]:
        """Everything found so far, oldest first, by any rank that reported to this process."""
        return list(self._findings)

    def ignores(self, cause: str) -> bool:
        return cause in self.ignore

    def state_dict(self) -> dict[str, Any]:
        """Return builtins only, so that a checkpoint loads where this package is missing."""
        findings, last = self._findings, len(self._findings) - 1
        places = sorted(
            range(len(findings)), key=lambda n: (findings[n].severity == "note", min(n, last - n))
        )
        saved = [to_record(findings[n]) for n in sorted(places[:MOST_FINDINGS_SAVED])]
        return {"version": STATE_VERSION, "findings": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["version"] > STATE_VERSION:
            what = f"The checkpoint's {type(self).__name__} state"
            raise NewerFormatError(what, state_dict["version"], STATE_VERSION)
        self._merge(map(from_record, state_dict["findings"]))

    def _monitors(self, runner: Any) -> Iterable[Listener]:
        """Return new monitors for the `Runner` of one call of a host."""
        raise NotImplementedError

    def _reset(self) -> None:
        self._findings: list[Finding] = []

    def _add(self, finding: Finding, is_writer: bool) -> None:
        self._findings.append(finding)

    def _merge(self, findings: Iterable[Finding]) -> None:
        if new := list(findings):
            distinct = {to_line(finding): finding for finding in (*new, *self._findings)}
            self._findings = sorted(distinct.values(), key=lambda finding: finding.time)
