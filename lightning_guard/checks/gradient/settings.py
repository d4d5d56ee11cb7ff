"""The options that the callback and the function share."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lightning_guard.engine.options import at_least

Splitter = Callable[[Any, list[int]], Any]


class Settings(NamedTuple):
    batch_sizes: tuple[int, ...] | None
    split_batch: Splitter | None
    cpu_seconds: float
    max_seconds: float

    @classmethod
    def checked(
        cls,
        batch_sizes: Iterable[int] | None,
        split_batch: Splitter | None,
        cpu_seconds: float,
        max_seconds: float | None,
    ) -> "Settings":
        if split_batch is not None and not callable(split_batch):
            raise ValueError(
                f"`split_batch` must be a function of a batch and a list of positions; "
                f"got {split_batch!r}."
            )
        most = math.inf if max_seconds is None else at_least("max_seconds", max_seconds, 0)
        return cls(_sizes(batch_sizes), split_batch, at_least("cpu_seconds", cpu_seconds, 0), most)


def _sizes(batch_sizes: Iterable[int] | None) -> tuple[int, ...] | None:
    if batch_sizes is None:
        return None
    if isinstance(batch_sizes, Iterable) and not isinstance(batch_sizes, str):
        sizes = tuple(at_least("batch_sizes", size, 1, whole=True) for size in batch_sizes)
        if max(sizes, default=0) >= 2:
            return sizes
    raise ValueError(
        f"`batch_sizes` must be a list of sizes, one of them 2 or more; got {batch_sizes!r}."
    )
