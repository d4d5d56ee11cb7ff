"""The series of a run's line charts, from its records and its logged scalars."""

import math
import re
from collections.abc import Sequence

import numpy as np
from tensorboard.data.provider import ScalarDatum

from lightning_guard.board.event_files import Record, Scalars
from lightning_guard.board.event_reader import MOST_POINTS
from lightning_guard.board.thinning import Point, with_extremes

# Lightning files what validation logs `on_step` under a count of the validation batches.
_VALIDATION = re.compile(r"(?i)(?!.*_step$)(?:.*[\W_])?(?:e?val|valid|validation|dev)(?:[\W_]|$)")
_TRAINING = re.compile(r"(?i)(?:train(?:ing)?[\W_])?loss(?:[\W_]train(?:ing)?)?(?:_step)?$")
_NORM = "guard/anomaly/gradient_norm_max"


def step_ratio(fit: Record | None) -> float:
    """Return the global steps for each step that Lightning logs by, such as 2 for a GAN.

    >>> [step_ratio({"global_step": n, "step": 49}) for n in (50, 98, 12)]
    [1, 2.0, 0.25]
    """
    updates, logged = (fit["global_step"], fit["step"]) if fit else (0, 0)
    if abs(updates - logged) <= 1 or not (updates and logged):
        return 1
    return round(updates / logged, 1) if updates > logged else 1 / round(logged / updates)


def in_global_steps(scalars: Scalars, ratio: float) -> Scalars:
    if ratio == 1:
        return scalars
    return {
        tag: [
            ScalarDatum(step=round(p.step * ratio), wall_time=p.wall_time, value=p.value)
            for p in points
        ]
        for tag, points in scalars.items()
    }


def loss(fits: list[Record], earlier: list[Record], logged: Scalars, began: float) -> Record:
    """Return the losses, and what was done to the run on the way.

    Args:
        fits: The records of the latest run's `LossChart`s, in order; `earlier` are other runs'.
        began: When that run began.
    """
    resumes = [fit["resumed_at"] for fit in fits if fit["resumed_at"] is not None]
    start = fits[0]["resumed_at"] or 0 if fits else 0
    before = [(step, value) for line in _lines(earlier)[:1] for step, value in line if step < start]
    validation, training = (_users_loss(logged, kind, began) for kind in (_VALIDATION, _TRAINING))
    return {
        "training": _lines(fits) or [training["points"]],
        "before_resume": before,
        "validation": validation,
        "resumes": resumes,
        "skips": fits[-1]["skips"] if fits else [],
        "rollbacks": fits[-1]["rollbacks"] if fits else [],
    }


def norms(logged: Scalars, began: float) -> Record:
    """Return the latest run's gradient norms or, where it has logged none, the directory's."""
    ours = {tag: points for tag, points in sorted(logged.items()) if tag.startswith("guard/")}
    earlier = all(point.wall_time < began for points in ours.values() for point in points)
    series = {
        tag.rpartition("/")[2]: _pooled(
            [p for p in points if earlier or p.wall_time >= began], keep_peaks="norm" in tag
        )
        for tag, points in ours.items()
    }
    return {"series": series, "earlier": earlier and bool(ours)}


def pace(logged: Scalars, began: float) -> list[tuple[float, int]]:
    """Return the seconds after its start at which the run reached its logging steps."""
    series = logged.get(_NORM) or max(logged.values(), key=len, default=[])
    points = [(p.step, round(p.wall_time - began, 3)) for p in series if p.wall_time >= began]
    return [(seconds, step) for step, seconds in with_extremes(points, MOST_POINTS // 4)]


def _lines(fits: list[Record]) -> list[list[Point]]:
    """Join the fits' lines. A fit erases what an earlier one has at its first step or beyond."""
    lines: dict[int, list[Point]] = {}
    for fit in fits:
        ratio = step_ratio(fit)
        for number, line in enumerate(fit["lines"]):
            points = [(round(step * ratio), value) for step, value in line]
            lines[number] = [p for p in lines.get(number, ()) if p[0] < points[0][0]] + points
    return list(lines.values())


def _users_loss(logged: Scalars, kind: re.Pattern[str], began: float) -> Record:
    """Of several tags the shortest is the likeliest to be the whole loss, and not a term of it."""
    own = {
        tag: [(p.step, p.value) for p in points if p.wall_time >= began]
        for tag, points in sorted(logged.items())
        if kind.match(tag)
    }
    tag = min(filter(own.get, own), key=len, default="")
    return {"tag": tag, "points": with_extremes(own.get(tag, []), MOST_POINTS // 4)}


def _pooled(points: Sequence[ScalarDatum], *, keep_peaks: bool) -> list[Point]:
    """Keep each group's last step, so that series which were logged together stay aligned."""
    stride = math.ceil(len(points) / MOST_POINTS) or 1
    groups = (points[start : start + stride] for start in range(0, len(points), stride))
    return [
        (
            group[-1].step,
            float(np.fmax.reduce([p.value for p in group])) if keep_peaks else group[-1].value,
        )
        for group in groups
    ]
