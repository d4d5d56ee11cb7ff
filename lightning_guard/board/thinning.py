"""Shorten a long series without losing its extremes."""

import math
from collections.abc import Sequence
from itertools import groupby

Point = tuple[int, float]
"""A step and its value."""


def with_extremes(points: Sequence[Point], stretches: int) -> list[Point]:
    """Keep both ends and, of each stretch of steps, the lowest, the highest and one NaN or Inf.

    >>> with_extremes(list(enumerate([3.0, 2.0, 9.0, 4.0, math.inf, 1.0, 2.0, 2.5])), 1)
    [(0, 3.0), (2, 9.0), (4, inf), (5, 1.0), (7, 2.5)]
    """
    if len(points) <= 2 * stretches:
        return list(points)
    steps, values = zip(*points, strict=True)
    width, kept = (steps[-1] - steps[0]) // stretches + 1, {0, len(points) - 1}
    for _, places in groupby(range(len(points)), lambda n: (steps[n] - steps[0]) // width):
        stretch = list(places)
        if finite := [n for n in stretch if math.isfinite(values[n])]:
            kept |= {min(finite, key=values.__getitem__), max(finite, key=values.__getitem__)}
        if len(finite) < len(stretch):
            kept.add(next(n for n in stretch if not math.isfinite(values[n])))
    return [points[n] for n in sorted(kept)]
