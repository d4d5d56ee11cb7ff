"""Where a non-finite value entered a step, the way that it took, and what it was computed from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lightning_guard.checks.anomaly.explain.classify import OpFault
from lightning_guard.engine.ops.source_location import Site
from lightning_guard.engine.tensors.describe import describe_tensor
from lightning_guard.engine.tensors.finite import first_index, non_finite_mask, pieces
from lightning_guard.engine.tensors.norms import exact_values

Kind = Literal["input", "state", "op", "kernel", "outside", "constant", "uninitialised", "remote"]
MOST_ORIGINS = 12
LONGEST_PATH = 24
COPYING_OPS = frozenset({"clone", "to", "cat", "stack", "index", "index_select", "copy", "gather"})


class Source(NamedTuple):
    """Where a tensor's values came from.

    Attributes:
        site: The op that computed them, unless they are only copies of the tensor named `place`.
        inputs: The members of the batch that they depend on.
    """

    site: Site | None = None
    place: str | None = None
    inputs: frozenset[str] = frozenset()
    uses_state: bool = False


UNKNOWN_SOURCE = Source()


@dataclass(eq=False)
class Origin:
    """Where non-finite values entered a step.

    Attributes:
        place: For `input` and `state`, the tensor's name.
        site: The op that made them, or else the first that read them.
        bad: For each axis, which of its indices hold some.
        element: The index of the first.
        fed_by: What the op's operands were computed from.
        is_mask: They are deliberate infinities, to blame only if nothing else is.
        could_be_mask: An op made only 0 and -inf, as `mask.log()` does, or reduced a mask.
    """

    kind: Kind
    site: Site | None
    place: str | None = None
    bad: Sequence[Tensor] = ()
    description: str = ""
    op_fault: OpFault | None = None
    is_mask: bool = False
    could_be_mask: bool = False
    element: tuple[int, ...] = ()
    fed_by: Source = UNKNOWN_SOURCE

    @property
    def identity(self) -> tuple[Any, ...]:
        """What stays the same from one rerun, layer or loop iteration to the next."""
        if self.place or not self.site:
            return self.kind, self.place
        return self.kind, self.site.op, self.site.file, self.site.line, self.site.backward

    @property
    def is_from_data(self) -> bool:
        """Whether the values depend on the batch alone, whatever the weights are."""
        return self.kind == "input" or (bool(self.fed_by.inputs) and not self.fed_by.uses_state)

    @property
    def is_like_a_mask(self) -> bool:
        return self.is_mask or self.could_be_mask


class Trail(NamedTuple):
    """The ops that a value has passed, as a linked list from the latest back."""

    site: Site
    earlier: "Trail | None"


Taint = dict[Origin, Trail | None]


def found(kind: Kind, place: str | None, tensor: Tensor, reader: Site | None) -> Origin:
    values = exact_values(tensor)
    bad = non_finite_mask(values)
    origin = Origin(kind, reader, place, by_axis(bad), describe_tensor(tensor))
    origin.is_mask = is_mask_like(values)
    origin.element = first_index(bad) if values.shape == tensor.shape else ()
    return origin


def only_copied(trail: Trail | None, birth: Site | None = None) -> bool:
    # `isfinite` begins with `abs`.
    while trail is not None and (trail.site.op in {*COPYING_OPS, "abs"} or trail.site is birth):
        trail = trail.earlier
    return trail is None


def is_mask_like(values: Tensor) -> bool:
    return all(bool(((piece == 0) | (piece == -math.inf)).all()) for piece in pieces(values))


def by_axis(bad: Tensor) -> list[Tensor]:
    """Say for each index of each axis whether it holds a bad element."""
    if bad.ndim == 1:
        return [bad.cpu()]
    axes = range(bad.ndim)
    return [bad.any([other for other in axes if other != axis]).cpu() for axis in axes]


def distinct_origins(taint: Taint) -> list[Origin]:
    """Return the earliest origin of each identity, in order."""
    first: dict[tuple[Any, ...], Origin] = {}
    for origin in taint:
        first.setdefault(origin.identity, origin)
    return list(first.values())


def most_relevant(taint: Taint) -> Taint:
    if len(taint) <= MOST_ORIGINS:
        return taint
    kept = sorted(distinct_origins(taint), key=lambda origin: origin.is_mask)
    return {origin: taint[origin] for origin in kept[:MOST_ORIGINS]}


def path_of(trail: Trail | None) -> list[Site]:
    """Return one site for each source line that the value passed, from its origin on."""
    sites: list[Site] = []
    while trail is not None:
        site, trail = trail
        if sites and sites[-1][1:] == site[1:]:
            sites[-1] = site
        elif site.file:
            sites.append(site)
    sites.reverse()
    half = LONGEST_PATH // 2
    return sites if len(sites) <= LONGEST_PATH else sites[:half] + sites[-half:]
