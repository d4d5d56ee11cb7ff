"""What the update check can conclude."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from lightning_guard.engine.ops.source_location import Site

UpdateCause = Literal[
    "no_gradient",
    "not_optimized",
    "not_moving",
    "stale_gradient",
    "wrong_mode",
    "duplicate_samples",
    "replicas_diverged",
    "not_checked",
]


class Reason(Enum):
    """The ways in which a cause comes about. Its name in lower case is `evidence["reason"]`."""

    CUT = auto()
    REWRAPPED = auto()
    FUNCTION_WITHOUT_GRAPH = auto()
    CUSTOM_BACKWARD = auto()
    FLAT = auto()
    ZERO_FACTORS = auto()
    CLEARED = auto()
    NO_BACKWARD = auto()
    NO_GRADIENT_AT_ALL = auto()

    IN_NO_OPTIMIZER = auto()
    FIXED_IN_EVAL = auto()
    NEVER_STEPPED = auto()

    ZERO_RATE = auto()
    DECAYED_RATE = auto()
    SLOW_WARM_UP = auto()
    TINY_UPDATE = auto()
    ROUNDING = auto()
    SCALED_CLIPPING = auto()
    SCALER_SKIPS = auto()

    EARLIER_UPDATE = auto()
    OTHER_OPTIMIZER = auto()

    DROPOUT = auto()
    SAMPLED_DROPOUT = auto()
    STATISTICS = auto()
    LEFT_IN_EVAL = auto()

    SAME_BATCHES = auto()
    SAME_SAMPLES = auto()
    SAME_MEMBER = auto()
    SAME_GENERATOR = auto()

    DIFFERENT_WEIGHTS = auto()

    OPAQUE_ENGINE = auto()
    DRAWN_BATCHES = auto()
    UNTRACED_GRADIENT = auto()
    UNTRACED_NOISE = auto()


@dataclass
class Verdict:
    """A diagnosis, which can travel between ranks.

    Attributes:
        parameters: Those concerned, as `named_parameters` names them.
        figures: What was measured. The sentences take their values from it.
    """

    reason: Reason
    parameters: list[str] = field(default_factory=list)
    site: Site | None = None
    figures: dict[str, Any] = field(default_factory=dict)


Keep = Callable[[Iterable[Verdict]], None]
"""Takes verdicts that are to be reported."""
