"""What a `FlowRecorder` records: values, and the calls that made them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_guard.engine.ops.source_location import Site


@dataclass(eq=False)
class CustomCall:
    """One call of an `autograd.Function`, inside which no graph is recorded.

    Attributes:
        has_graph: Its result turned out to be part of one.
    """

    site: Site
    has_graph: bool = False


@dataclass(eq=False)
class FlowCall:
    """A call that read a followed value.

    Attributes:
        is_declared: It ran under the user's `no_grad`.
        is_switched_off: It multiplies by a plain 0.
        is_elementwise: It is a function of one tensor with several elements, such as `relu`.
        is_layer: One of its arguments is a trainable matrix or kernel.
        is_wrapping: It stands for the making of a new tensor around a value's memory, which no
            mode sees. The site is that of the tensor's first use.
        factors: For a product of followed values, whether each was not all zeros.
    """

    site: Site
    function: CustomCall | None = None
    is_declared: bool = False
    is_switched_off: bool = False
    is_elementwise: bool = False
    is_layer: bool = False
    is_wrapping: bool = False
    factors: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class FlowValue:
    """A followed parameter, or a tensor that was computed from one.

    Attributes:
        inputs: Each with whether the call lost its graph.
        arrivals: For each gradient that reached it, whether that was not all zeros. `None` for a
            value that was never used as part of a graph.
        is_term: Its elements all got the same gradient, as they do if the loss just adds them up.
    """

    call: FlowCall | None = None
    inputs: list[tuple["FlowValue", bool]] = field(default_factory=list)
    arrivals: list[Tensor] | None = None
    is_term: Tensor | bool = False


class BackwardCall(NamedTuple):
    """A backward pass, with those of its losses that are followed."""

    losses: list[FlowValue]
    sizes: list[Tensor]
