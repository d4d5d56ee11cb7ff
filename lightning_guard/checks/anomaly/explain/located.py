"""A NaN or Inf whose origin is known, and what further reruns have shown about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_guard.checks.anomaly.fix.changes import Change
from lightning_guard.checks.anomaly.trace.origins import Origin
from lightning_guard.engine.ops.source_location import Site


class Sink(NamedTuple):
    """A non-finite result of a step, or what the step did in place of returning one.

    Attributes:
        has_nan: An output or a buffer holds more than infinities.
        is_number: An output is no array.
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


class SampleTrait(NamedTuple):
    """What sets the guilty samples apart in one member of the batch, with an example."""

    place: str
    kind: str
    value: float


@dataclass
class Located:
    """Each step of the diagnosis fills in some of this.

    Attributes:
        path: One site for each line that the value passed.
        finite_on_cpu: For an input on a device, whether it was sound before its transfer.
        follows_data: Replacing the `samples` removes the fault.
        sign: For an operand that is too negative for rounding to explain, where that began.
        underflow: The op's operand had vanished, and in this dtype the step is finite.
    """

    origin: Origin
    sink: Sink
    path: list[Site]
    finite_on_cpu: bool | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    follows_data: bool = True
    traits: Sequence[SampleTrait] = ()
    sign: Sign | None = None
    fix: Fix | None = None
    underflow: str | None = None
