"""Find a generator of random numbers that every worker has got in the same state.

Noise that is added to different rows shows in no fingerprint. So each worker posts the state of the
generators that it has drawn from. Spawned workers import this file.
"""

import json
import pickle
import random
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lightning_guard.engine.ops.code_owner import code_owner, names_in
from lightning_guard.engine.state.saved_native import Generator

_BYTES_PER_WORKER = 2048
_MOST_OBJECTS, _MOST_ITEMS, _MOST_POSTED = 2000, 64, 4


class PostingCollate:
    """Calls the user's `collate_fn`, and posts after a worker's second batch."""

    def __init__(self, collate: Callable[[Any], Any], workers: int) -> None:
        self.__wrapped__ = collate
        shape = workers, _BYTES_PER_WORKER
        self._board = torch.zeros(shape, dtype=torch.uint8, device="cpu").share_memory_()
        self._batches = 0
        self._before: dict[str, int] = {}

    def __call__(self, samples: Any) -> Any:
        batch = self.__wrapped__(samples)
        self._batches += 1
        if self._batches <= 2:
            with suppress(Exception):  # no post, no finding; the worker itself is unaffected
                self._post()
        return batch

    def shared(self) -> dict[str, list[int]]:
        """Return each generator that has run the same course in several workers, with those."""
        workers = defaultdict(list)
        for worker, row in enumerate(self._board.numpy()):
            with suppress(ValueError):  # nothing is posted yet
                for place, state in json.loads(row.tobytes().rstrip(b"\0")):
                    workers[place, state].append(worker)
        return {place: each for (place, _), each in workers.items() if len(each) > 1}

    def _post(self) -> None:
        worker: Any = get_worker_info()
        found = _generators({"dataset": worker.dataset, "collate_fn": self.__wrapped__})
        states = {place: _digest(generator) for place, generator in found}
        moved = [
            (place, now) for place, now in states.items() if self._before.get(place, now) != now
        ]
        self._before = states
        text = json.dumps(moved[:_MOST_POSTED]).encode()
        self._board.numpy()[worker.id, : len(text)] = np.frombuffer(text, np.uint8)


def _digest(generator: Any) -> int:
    state = Generator(generator).state
    return zlib.crc32(pickle.dumps(state.numpy() if isinstance(state, Tensor) else state))


def _generators(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the global ones, and the nearest that the roots hold or that their code names."""
    yield "random", random.getstate.__self__  # type: ignore[attr-defined]
    yield "np.random", np.random.get_bit_generator()  # type: ignore[attr-defined]
    yield "torch.default_generator", torch.default_generator
    queue, seen = deque(roots.items()), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        place, value = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if not issubclass(type(value), Generator.KINDS):
                queue += _members(place, value)
            elif type(value) is not random.SystemRandom:
                yield place, value


def _members(place: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is FunctionType and code_owner(value.__module__) == "user":
        names = value.__globals__.keys() & names_in(value.__code__)
        yield from ((name, value.__globals__[name]) for name in sorted(names))
    elif issubclass(kind, dict):
        yield from ((f"{place}[{k!r}]", v) for k, v in islice(dict.items(value), _MOST_ITEMS))
    elif kind in (list, tuple):
        yield from ((f"{place}[{n}]", v) for n, v in enumerate(value[:_MOST_ITEMS]))
    elif not issubclass(kind, (type, ModuleType, Tensor)):
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            yield from ((f"{place}.{name}", each) for name, each in attributes.items())
        if code_owner(kind.__module__) == "user":
            yield from ((f"{place}.{name}", each) for name, each in vars(kind).items())
