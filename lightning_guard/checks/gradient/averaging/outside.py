"""What a user's loop multiplies a step's loss by, on its way from the step to `backward`."""

import math
from typing import NamedTuple

from torch import Tensor

from lightning_guard.engine.host import Host
from lightning_guard.engine.ranks import Ranks

ABOUT_SCALE = ("sum_reduction", "wrong_scale", "uneven_weighting")
"""The causes that such a factor can correct."""
_ALIKE = 0.01  # a loss in bfloat16 rounds the factor


class Weighting(NamedTuple):
    """The factor by which the loop has multiplied the losses of one update, on all ranks.

    Attributes:
        factor: NaN unless all the losses had the same one.
        is_mixed: They are losses of different kinds, which are meant to be added up.
    """

    factor: float = math.nan
    steps: int = 1
    is_mixed: bool = False

    @property
    def is_absent(self) -> bool:
        return math.isclose(self.factor, 1, rel_tol=_ALIKE)

    @property
    def is_mean(self) -> bool:
        return math.isclose(self.factor * self.steps, 1, rel_tol=_ALIKE)

    def confirms(self, cause: str) -> bool:
        """Say whether what the probes have found in the step holds for the update too."""
        if cause == "uneven_weighting":
            return not (math.isnan(self.factor) or self.is_mixed)
        return self.is_absent or self.is_mean


class OutsideFactors:
    """Records the factor of each step of one update."""

    def __init__(self, host: Host, ranks: Ranks) -> None:
        self._host, self._ranks = host, ranks
        self._steps: list[list[Tensor]] = []
        self._objectives: set[int] = set()

    def __len__(self) -> int:
        return len(self._steps)

    def batch_started(self) -> None:
        self._steps.append([])
        self._objectives.add(self._host.objective)
        assert self._host.weigh_next_loss is not None
        self._host.weigh_next_loss(self._steps[-1].append)

    def weighting(self) -> Weighting:
        """Call this before the update. A collective."""
        scale = self._host.scaler.get_scale() if self._host.scaler else 1
        own = [sum(float(each.detach()) for each in passes) / scale for passes in self._steps]
        first = self._ranks.first(own[0])
        is_odd = not all(math.isclose(factor, first, rel_tol=_ALIKE) for factor in own)
        is_common = not self._ranks.any(is_odd) and 0 < first < math.inf
        return Weighting(first if is_common else math.nan, len(own), len(self._objectives) > 1)
