"""A diagnosis, before it is put into words. It is picklable, to travel between ranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lightning_guard.checks.anomaly.detect.curve import Point
from lightning_guard.checks.anomaly.detect.spikes import Spike
from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.checks.anomaly.fix.changes import Change
from lightning_guard.checks.anomaly.trace.origins import Kind
from lightning_guard.engine.batches.dataset_rows import Rows
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.findings.finding import Position, Severity, Stage, utc_now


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


NO_SYMPTOM = Symptom()


class Sink(NamedTuple):
    """A non-finite result of a step, or what the step did in place of returning one.

    Attributes:
        has_nan: For an output, that it holds more than infinities; `is_number` that it is no array.
    """

    kind: Literal["loss", "buffer", "gradient", "output", "error", "stand_in"]
    name: str
    has_nan: bool = False
    is_number: bool = False


class Fix(NamedTuple):
    """A rerun with some changes made, and the losses that it gave.

    Attributes:
        is_finite: So were all its results. That is no cure if a loss `is_huge`.
    """

    changes: list[Change]
    is_finite: bool
    losses: list[float]
    is_huge: bool = False

    @property
    def is_verified(self) -> bool:
        return self.is_finite and not self.is_huge


class Sign(NamedTuple):
    """Where a negative operand got its sign: in a tensor that the step was given, or from an op."""

    place: str | None
    site: Site | None
    lowest: float


class Trait(NamedTuple):
    """What sets the guilty samples apart in one member of the batch, with an example."""

    place: str
    kind: str
    value: float


class Located(NamedTuple):
    """The origin is known.

    Attributes:
        site: The op that made the value, or else the first that read it.
        path: One site for each line that it passed.
        finite_on_cpu: For an input on a device, whether it was sound before its transfer.
        element: The index of the first bad value: in the named tensor, or in the op's result.
        sign: For an operand that is too negative for rounding to explain, where that began.
        underflow: The op's operand had vanished, and in this dtype the step is finite.
    """

    kind: Kind
    site: Site | None
    values: str
    op_fault: OpFault | None
    sink: Sink
    path: list[Site]
    element: tuple[int, ...] = ()
    finite_on_cpu: bool | None = None
    traits: Sequence[Trait] = ()
    fix: Fix | None = None
    underflow: str | None = None
    sign: Sign | None = None


class NotReproduced(NamedTuple):
    """A rerun was finite.

    Attributes:
        follows: Set if the compiled step fails again, or a loop has edited sound gradients.
        has_other_masks: cuDNN drew an RNN's dropout, which a rerun cannot repeat.
    """

    symptom: Symptom
    follows: Literal["compiler", "draw", "edit"] | None
    has_other_masks: bool = False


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


class Diverged(NamedTuple):
    """The weights have run away.

    Attributes:
        foot: Where the climb began; `course` has the run's first point, and some from there on.
        first_to_grow: A module, and how many times larger its weights have become.
        scaled_back: This batch's loss with the weights at their earlier size.
        leap_at: The step of a batch whose loss leapt while the weights were still ordinary.
        learning_rate: The present one.
        has_ended: In a NaN or an Inf.
    """

    foot: Point
    course: list[Point]
    schedulers: list[str]
    first_to_grow: tuple[str, float] | None
    scaled_back: float | None
    leap_at: int | None
    learning_rate: float
    has_ended: bool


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


class Hook(NamedTuple):
    """A hook of the user's. `names_it` if its code mentions the tensor that went bad."""

    name: str
    file: str
    line: int
    names_it: bool


class Outcome(NamedTuple):
    """Why a policy has acted as it did."""

    kind: Literal[
        "scale_fell",
        "scaler_skips",
        "skipped",
        "removed",
        "in_state",
        "impatient",
        "irreversible",
        "no_undo",
        "rolled_back",
        "backed_off",
        "exhausted",
        "no_state",
    ]
    times: int = 0
    scale: float = 0.0
    step: int = 0
    error: str = ""


@dataclass(frozen=True)
class Fault:
    """What went wrong with one batch, and what was done about it.

    Attributes:
        place: The name of the tensor that was bad: a batch's member, a parameter or a buffer.
        site: The op at fault. `module` is its module, or the one that holds the parameter.
        uses_weights: The op at fault got values that depend on the weights.
        is_from_data: The bad value depends on the batch alone, whatever the weights are.
        follows_data: Replacing the samples removes the fault.
        identifiers: What the batch calls them, by the place of those names.
        sound_at: For bad state, the last step that found it sound. That becomes the `position`,
            and `noticed_at` the step that it spoiled. `hooks` have run in between.
        early: The number of updates so far and the learning rate, if they may have ruined the
            weights at once.
        has_other_draws: The rerun drew other random numbers than the compiled step.
        not_rewound: What the step writes that its rerun did not start from.
        cut_short: Why the search for samples did not take place.
        checkpoint: The path of the last good state, and its global step.
        bundle: Its path; `not_bundled` says why there is none, although one was due.
    """

    position: Position
    cause: str
    stage: Stage
    detail: Located | NotReproduced | NotRerun | Spiked | Diverged | Damaged
    severity: Severity = "error"
    place: str | None = None
    site: Site | None = None
    module: str | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    uses_weights: bool = False
    is_from_data: bool = False
    follows_data: bool = True
    rows: Rows | None = None
    identifiers: dict[str, list[int | str]] = field(default_factory=dict)
    sound_at: Position | None = None
    noticed_at: Position | None = None
    hooks: Sequence[Hook] = ()
    early: tuple[int, float] | None = None
    has_other_draws: bool = False
    dataloader_idx: int | None = None
    not_rewound: Sequence[str] = ()
    cut_short: str | None = None
    checkpoint: tuple[str, int] | None = None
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
    def is_handled(self) -> bool:
        """Whether the step saw the value itself, and returned nothing or a stand-in."""
        return isinstance(self.detail, Located) and self.detail.sink.kind == "stand_in"

    @property
    def is_in_state(self) -> bool:
        """Whether the model itself has been harmed, so that dropping the batch is not enough."""
        is_spiked = isinstance(self.detail, Spiked) and self.detail.is_in_weights
        return is_spiked or bool(self.early) or self.stage in ("optimizer", "state")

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
        parts = [self.position.get("phase"), self.cause, self.stage, *where, place]
        if isinstance(self.detail, Diverged):
            parts += [self.detail.foot.step, self.detail.has_ended]
        return "|".join(map(str, parts + ["handled"] * self.is_handled))

    def ending(self, severity: Severity, outcome: Outcome) -> "Fault":
        return replace(self, severity=severity, outcomes=(*self.outcomes, outcome))
