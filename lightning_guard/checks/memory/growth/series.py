"""Judge whether a series of levels is rising, is flat, or cannot be decided yet."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple


class Slope(NamedTuple):
    """The slopes between neighbours in a series."""

    typical: float
    evenness: float
    """The least slope over the typical one; 1 for a straight line."""


def steady_slope(xs: Sequence[float], ys: Sequence[float], lag: int = 1) -> Slope | None:
    """Return the slope if every part of a series rises and the last part has not slowed.

    Args:
        lag: Compare points this far apart, so that a staircase counts as steady.

    >>> steady_slope(range(4), [0, 40, 580, 620]).typical  # one jump does not hide a leak
    40.0
    >>> warm_up, jump = [0, 80, 120, 140], [0, 0, 500, 501]
    >>> steady_slope(range(4), warm_up), steady_slope(range(4), jump)
    (None, None)
    """
    slopes = [(ys[n] - ys[n - lag]) / (xs[n] - xs[n - lag]) for n in range(lag, len(xs))]
    middle = median(slopes) if len(slopes) > 2 else min(slopes)
    last = (ys[-1] - ys[-2]) / (xs[-1] - xs[-2])
    if middle <= 0 or min(slopes) < 0.4 * middle or min(slopes[-1], 2 * last) < 0.7 * middle:
        return None
    overall = (ys[-1] - ys[0]) / (xs[-1] - xs[0])
    is_staircase = max(slopes) >= 1.4 * middle and lag > 1
    return Slope(overall if is_staircase and overall < 2 * middle else middle, min(slopes) / middle)


def is_flat(xs: Sequence[float], ys: Sequence[float], tolerance: float) -> bool:
    """Say whether a series gains less than `tolerance` for each unit of `xs`.

    A series that is neither flat nor has a `steady_slope` is undecided.

    >>> staircase, refilling = [0, 0, 9, 9], [9, 0, 3, 6]
    >>> [is_flat(range(4), ys, 1) for ys in ([5, 6, 5, 6], staircase, refilling)]
    [True, False, False]
    """
    middle = len(ys) // 2
    early, late = ys[:middle], ys[middle:]
    rise = max(max(late) - max(early), min(late) - min(early))
    slopes = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(zip(xs, ys, strict=True)))
    return rise < tolerance * (xs[middle] - xs[0]) and median(slopes) <= tolerance
