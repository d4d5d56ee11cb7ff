"""What the batches so far have looked like, so that one which fails can be told apart."""

import operator
from collections import defaultdict, deque
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lightning_guard.compat.compiled import CompiledCode
from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import BatchMonitor, Monitor
from lightning_guard.engine.ops.function_mode import FunctionCall
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.step import Step
from lightning_guard.observe.call_listener import Around, CallHook
from lightning_guard.observe.elements import is_plain

BatchShapes = dict[str, tuple[int, ...]]
_INDEXED = {
    "embedding": ("input", "weight", 0),
    "cross_entropy": ("target", "input", 1),
    "nll_loss": ("target", "input", 1),
}
"""By function: the argument with the indices, and the argument and the axis that bound them."""
_SHAPE = operator.attrgetter("shape")
_MOST_ELEMENTS, _SAME_VALUES = 2**22, 0.8


class IndexBound(NamedTuple):
    """A tensor of the batch is used as indices by `op`, which has room for `size` of them."""

    place: str
    op: str
    size: int
    ignored: int | None


class ShapeRange:
    """The least and the greatest size of each axis, in the batches whose steps have returned."""

    def __init__(self) -> None:
        self.lowest: BatchShapes = {}
        self.highest: BatchShapes = {}

    def add(self, shapes: BatchShapes) -> None:
        for place, shape in shapes.items():
            if len(self.lowest.setdefault(place, shape)) == len(shape):
                self.lowest[place] = tuple(map(min, self.lowest[place], shape))
                self.highest[place] = tuple(map(max, self.highest.get(place, shape), shape))


class BatchHistory(Monitor):
    """Notes the shapes of every batch, at the cost of a few microseconds.

    Attributes:
        shapes: By the name of the step. The batch of the running step is not among them yet.
    """

    handles_failures = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.shapes: dict[str, ShapeRange] = defaultdict(ShapeRange)
        self._latest: tuple[str, BatchShapes | list[tuple[int, ...]]] | None = None
        self._added: object = None

    def step_started(self, step: Step, batch: Any) -> None:
        if (latest := self._latest) != self._added and latest is not None:
            name, shapes = self._added = latest
            self.shapes[name].add(shapes if isinstance(shapes, dict) else _by_place(shapes))
        try:
            is_flat = type(batch) in (list, tuple) and set(map(type, batch)) == {Tensor}
            self._latest = step.name, list(map(_SHAPE, batch)) if is_flat else shapes_of(batch)
        except Exception:  # a batch that cannot be read only loses its comparison
            self._latest = None

    def step_raised(self, step: Step, error: BaseException) -> None:
        self._latest = None  # the loop may catch the error, and go on


def shapes_of(batch: Any) -> BatchShapes:
    return {place: each.shape for place, each in tensor_leaves(batch).items() if not each.is_nested}


def _by_place(shapes: list[tuple[int, ...]]) -> BatchShapes:
    return {f"batch[{n}]": shape for n, shape in enumerate(shapes)}


class IndexBounds(BatchMonitor):
    """Listens to the second training step for the tensors of its batch that serve as indices.

    After a device-side assert nothing can run on the device, so they must be known beforehand.
    """

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.found: list[IndexBound] = []
        self._compiled, self._members = CompiledCode(), dict[str, Tensor]()
        self._calls: deque[_Indexing] = deque(maxlen=16)

    def step_started(self, step: Step, batch: Any) -> None:
        if not step.is_training or is_capturing(self.host.device):
            return
        if self.counts.batches == 1:
            self.during_batch.enter_context(self._compiled.noticing())
        elif (members := _integers(batch)) and not self._compiled.has_run:
            self._members, hook = members, CallHook(self.host.module, self._note_call, _INDEXED)
            self.during_batch.enter_context(hook.listening())

    def step_raised(self, step: Step, error: BaseException) -> None:
        self.close()

    def step_ended(self, step: Step, output: Any) -> None:
        self.during_batch.close()
        self.found = [bound for call in self._calls for bound in call.bounds(self._members)]
        if self.counts.batches > 1:
            self.runner.remove(self)

    def close(self) -> None:
        super().close()
        self._calls.clear()
        self._members = {}

    def _note_call(self, call: FunctionCall, _: Any) -> Around:
        second = "weight" if call.name == "embedding" else "target"
        arguments = {"input": call.argument(0, "input"), second: call.argument(1, second)}
        if found := _indexing(call.name, call.kwargs | arguments):
            self._calls.append(found)
        yield call


class _Indexing(NamedTuple):
    """A call that takes indices below `size`."""

    op: str
    indices: Tensor
    size: int
    ignored: int | None

    def bounds(self, members: dict[str, Tensor]) -> Iterator[IndexBound]:
        """Match by values, since the step may have cut, cast or shifted a tensor of the batch."""
        used = set(self.indices.cpu().unique().tolist()) - {self.ignored}
        for place, member in members.items():
            held = set(member.cpu().unique().tolist()) - {self.ignored}
            is_alike = len(used & held) > _SAME_VALUES * len(used | held)
            is_as_large = self.indices.numel() <= member.numel() <= 2 * self.indices.numel()
            if is_alike and is_as_large and all(0 <= each < self.size for each in held - used):
                yield IndexBound(place, self.op, self.size, self.ignored)


def bounds_in(error: BaseException, batch: Any) -> list[IndexBound]:
    """Read the bounds from the call that raised. That also serves a run's first step on a CPU."""
    frame = [each for each, _ in walk_tb(error.__traceback__)][-1]
    name = frame.f_code.co_name
    if name not in _INDEXED or frame.f_globals is not vars(F):
        return []
    found = _indexing(name, frame.f_locals)
    return list(found.bounds(_integers(batch))) if found else []


def _indexing(op: str, arguments: dict[str, Any]) -> _Indexing | None:
    name, other, axis = _INDEXED[op]
    indices, table = arguments.get(name), arguments.get(other)
    are_indices = is_plain(indices) and not indices.is_floating_point()
    if not (are_indices and isinstance(table, Tensor) and table.ndim > axis):
        return None
    return _Indexing(op, arguments[name].detach(), table.shape[axis], arguments.get("ignore_index"))


def _integers(batch: Any) -> dict[str, Tensor]:
    return {
        place: each
        for place, each in tensor_leaves(batch).items()
        if is_plain(each) and not each.is_floating_point() and each.numel() <= _MOST_ELEMENTS
    }
