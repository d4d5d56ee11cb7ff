"""Explain a fault that only compiled code shows. It draws other random numbers than eager code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import torch

from lightning_guard.checks.anomaly.explain.observer import Observation
from lightning_guard.compat.devices import seed_streams
from lightning_guard.compat.dispatch import (
    Op,
    TorchDispatchMode,
    all_arguments,
    has_compiled_code,
    op_name,
)
from lightning_guard.engine.refusals import CannotRerun
from lightning_guard.engine.rerun.rerun import Rerun

_SEEDS = (1, 2, 3)


def blame_compiled_code(rerun: Rerun[Observation]) -> Literal["compiler", "draw"] | None:
    """Return what a fault follows that the compiled step has, and the eager one has not.

    If other random numbers make the eager step fail too, they become the rerun's `condition`.
    """
    seeds = [partial(_seeded, seed, rerun.record.device) for seed in _SEEDS]
    try:
        if not (has_compiled_code() and rerun.run(compiled=True).sinks):
            return None
        always = all(rerun.run(mode=seeded(), compiled=True).sinks for seeded in seeds)
        extremes = [] if always else [partial(_ExtremeDraws, high) for high in (False, True)]
        conditions: list[Callable[[], AbstractContextManager[Any]]] = [*seeds, *extremes]
        rerun.condition = next((c for c in conditions if rerun.run(mode=c()).sinks), None)
    except CannotRerun:
        return None
    return "compiler" if always and rerun.condition is None else "draw"


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    seed_streams(seed, device)  # the sandbox puts them back
    yield


class _ExtremeDraws(TorchDispatchMode):
    """Gives the first element of every uniform draw the lowest or the highest possible value."""

    def __init__(self, is_high: bool) -> None:
        super().__init__()
        self._is_high = is_high

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op_name(op).strip("_").removesuffix("_like")
        if name in ("rand", "uniform", "randint") and result.numel():
            given = all_arguments(op, args, kwargs or {})
            low, high = (
                given.get("low", given.get("from", 0)),
                given.get("high", given.get("to", 1)),
            )
            gap = 1 if name == "randint" else (high - low) * torch.finfo(result.dtype).eps / 2
            result[(0,) * result.ndim] = high - gap if self._is_high else low
        return result
