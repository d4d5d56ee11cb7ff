"""The fields of a finding."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Literal, TypedDict

Severity = Literal["note", "warning", "error"]
Phase = Literal["train", "validation", "test", "predict"]
Stage = Literal["input", "forward", "backward", "optimizer", "state"]


class Position(TypedDict, total=False):
    """The fields of a finding that say when."""

    phase: Phase | None
    epoch: int | None
    batch_idx: int | None
    total_batch_idx: int | None
    global_step: int | None
    rank: int | None


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")


@dataclass(frozen=True, kw_only=True)
class FindingFields:
    """A `Finding` without its ways of showing itself."""

    check: str
    severity: Severity
    cause: str
    summary: str
    hint: str | None = None
    phase: Phase | None = None
    epoch: int | None = None
    batch_idx: int | None = None
    total_batch_idx: int | None = None
    global_step: int | None = None
    rank: int | None = None
    stage: Stage | None = None
    module: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    samples: list[int] | None = None
    run_id: str | None = None
    time: str = field(default_factory=utc_now)
    evidence: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "evidence", json_safe(self.evidence))
        if self.samples is not None:
            object.__setattr__(self, "samples", sorted(map(int, self.samples)))


def json_safe(value: Any) -> Any:
    """Reduce a value to what strict JSON and a weights-only checkpoint can hold.

    >>> json_safe({"range": (0.5, float("-inf")), 1: None})
    {'range': [0.5, '-inf'], '1': None}
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_safe(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, int) else str(value)
