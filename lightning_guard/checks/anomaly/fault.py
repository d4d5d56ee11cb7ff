"""A diagnosis, before it is put into words. It is picklable, to travel between ranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lightning_guard.checks.anomaly.detect.spikes import Spike
from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.checks.anomaly.trace.origins import Kind
from lightning_guard.engine.batches.dataset_rows import Rows
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.findings.finding import Position, Severity, Stage, utc_now


@dataclass(frozen=True, eq=False)
class Symptom:
    """What the cheap test saw. `results` are buffers, or an evaluation step's outputs."""

    loss: bool = False
    gradients: list[str] = field(default_factory=list)
    results: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.loss or self.gradients or self.results)

    def __or__(self, other: "Symptom") -> "Symptom":
        return Symptom(
            self.loss or other.loss,
            list(dict.fromkeys(self.gradients + other.gradients)),
            list(dict.fromkeys(self.results + other.results)),
        )

    @property
    def stage(self) -> Stage:
        return "forward" if self.loss or self.results else "backward"


NO_SYMPTOM = Symptom()


class Sink(NamedTuple):
    """A non-finite result of a step."""

    kind: Literal["loss", "buffer", "gradient", "output", "error"]
    name: str


class Located(NamedTuple):
    """The origin is known.

    Attributes:
        site: The op that made the value, or else the first that read it.
        path: One site for each line that it passed.
        finite_on_cpu: For an input on a device, whether it was sound before its transfer.
    """

    kind: Kind
    site: Site | None
    values: str
    op_fault: OpFault | None
    sink: Sink
    path: list[Site]
    finite_on_cpu: bool | None = None


class NotReproduced(NamedTuple):
    symptom: Symptom
    compiled_only: bool


class NotRerun(NamedTuple):
    """`bad_inputs` describes the batch's non-finite tensors, unless the batch is unknown."""

    symptom: Symptom
    reason: str
    bad_inputs: dict[str, str] | None = None


class Leap(NamedTuple):
    """The first op whose result is far larger than on ordinary samples."""

    site: Site
    peak: float
    usual: float


class Spiked(NamedTuple):
    """`largest` is the parameter with the largest gradient, and that gradient's norm."""

    spike: Spike
    largest: tuple[str, float] | None
    on_rerun: float | None = None
    not_rerun: str | None = None
    is_in_weights: bool = False
    leap: Leap | None = None


class Damaged(NamedTuple):
    """An update has left a parameter non-finite, or its state.

    Attributes:
        by: What was wrong: an option, the state, an `eps` that is 0, or the weights themselves.
        key: That option or state; `setting` is the option's value, or `eps`.
        values: Describes that state if it is at fault, or else the parameter.
        last_clean_step: Of the last full scan, if only a full scan found this.
    """

    by: Literal["option", "state", "eps", "weights", "unknown"]
    optimizer: str | None
    dtype: str
    key: str | None
    setting: float
    values: str
    last_clean_step: int | None = None
    after: Spiked | None = None


class Outcome(NamedTuple):
    """Why a policy has acted as it did."""

    kind: Literal[
        "scale_fell", "scaler_skips", "skipped", "in_state", "impatient", "irreversible", "no_undo"
    ]
    streak: int = 0
    scale: float = 0.0
    error: str = ""


@dataclass(frozen=True)
class Fault:
    """What went wrong with one batch, and what was done about it.

    Attributes:
        place: The name of the tensor that was bad: a batch's member, a parameter or a buffer.
        site: The op at fault. `module` is its module, or the one that holds the parameter.
        follows_data: Replacing the samples removes the fault.
        not_rewound: What the step writes that its rerun did not start from.
        cut_short: Why the search for samples did not take place.
        bundle: Its path; `not_bundled` says why there is none, although one was due.
    """

    position: Position
    cause: str
    stage: Stage
    detail: Located | NotReproduced | NotRerun | Spiked | Damaged
    severity: Severity = "error"
    place: str | None = None
    site: Site | None = None
    module: str | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    follows_data: bool = True
    rows: Rows | None = None
    dataloader_idx: int | None = None
    not_rewound: Sequence[str] = ()
    cut_short: str | None = None
    bundle: str | None = None
    not_bundled: str | None = None
    outcomes: tuple[Outcome, ...] = ()
    time: str = field(default_factory=utc_now)

    @classmethod
    def not_rerun(cls, position: Position, detail: NotRerun) -> "Fault":
        return cls(position, "unknown", detail.symptom.stage, detail)

    @property
    def was_rerun(self) -> bool:
        return not isinstance(self.detail, NotRerun)

    @property
    def where(self) -> dict[str, Any]:
        """The fields of a finding that say where."""
        optimizer = self.detail.optimizer if isinstance(self.detail, Damaged) else None
        op = optimizer and f"{optimizer}.step"
        unlocated = {"op": op, "module": self.module, "file": None, "line": None}
        return self.site.fields() if self.site else unlocated

    @property
    def key(self) -> str:
        """The same for two sightings of one fault. Checkpoints hold it."""
        place = re.sub(r"\[\d+\](?=.)", "[]", self.place or "")
        where = map(self.where.get, ("op", "file", "line", "module"))
        return "|".join(
            map(str, (self.position.get("phase"), self.cause, self.stage, *where, place))
        )

    def ending(self, severity: Severity, outcome: Outcome) -> "Fault":
        return replace(self, severity=severity, outcomes=(*self.outcomes, outcome))
