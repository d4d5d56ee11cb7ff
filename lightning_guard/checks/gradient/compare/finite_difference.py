"""Move the weights along the gradient, and see whether the loss follows as it predicts."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from lightning_guard.checks.gradient.probe.conditions import STEADY
from lightning_guard.checks.gradient.probe.observer import copy_of
from lightning_guard.checks.gradient.probe.prober import Prober, Samples
from lightning_guard.engine.ops.float32 import HALVES, in_float32
from lightning_guard.engine.tensors.norms import exact_values, measure, to_cpu

# A step moves the loss or the weights by this share: above rounding, and still linear.
_CHANGE_OF_LOSS = 0.01
_CHANGE_OF_WEIGHTS = 0.01


def slope_ratio(prober: Prober, samples: Samples, only: str | None = None) -> float | None:
    """Return this rank's change of the loss, over what the gradient predicts, if that can be had.

    Of ranks that probe together, only the first moves its weights.

    Args:
        only: The one parameter to move.
    """
    module, step = prober.step.module, prober.step
    if any(p.dtype in HALVES for p in module.parameters()):
        return None  # too coarse

    def norm(tensors: Iterable[Tensor]) -> float:
        each = measure(dict(enumerate(map(exact_values, tensors)))).norms
        return math.hypot(*to_cpu(each, prober.device))

    outcome = prober.run(samples, STEADY, in_float32(step), scale=1.0, keep=copy_of(only))
    direction = outcome.gradients
    slope, level = prober.peers.first((norm(direction.values()), abs(outcome.loss.item())))
    if not 0 < slope < math.inf:
        return None
    weights = prober.peers.first(norm(module.parameters()))
    size = min(_CHANGE_OF_LOSS * max(level, 0.1) / slope, _CHANGE_OF_WEIGHTS * weights) / slope
    own = {} if prober.peers.rank else direction
    ahead, behind = (
        prober.run(samples, STEADY, in_float32(step), _moved(module, own, signed)).loss.item()
        for signed in (size, -size)
    )
    return (ahead - behind) / (2 * size * slope**2)


@contextmanager
def _moved(module: nn.Module, direction: dict[str, Tensor], step: float) -> Iterator[None]:
    """Move the weights inside a sandbox, which undoes an assignment to `.data`."""
    for name, parameter in module.named_parameters():
        if name in direction:
            parameter.data = parameter.data.add(direction[name], alpha=step)
    yield
