"""Record a step without copying its batch, or Python's and NumPy's random streams.

On a CPU those copies would cost a small model a tenth of its time. They are left out only while
the fully recorded steps show that the step neither edits its batch nor draws from those streams.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_guard.compat.devices import CPU, RandomState
from lightning_guard.engine.rerun.step_record import StepRecord
from lightning_guard.engine.state.saved import Saved
from lightning_guard.engine.state.snapshot import Snapshot
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Position


class LightStart(NamedTuple):
    step: Step
    batch: Any
    tensors: Sequence[Tensor]
    versions: list[int]
    copies: list[Any]
    random: Tensor

    def is_edited(self) -> bool:
        return self.versions != [tensor._version for tensor in self.tensors]


class LightRecords:
    """Learns whether records without those copies suffice, and makes them.

    Attributes:
        is_safe: No step so far has done what such a record would miss.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_safe = device == CPU
        self.follow([])
        self._stream: RandomState | None = None
        self._tensors: list[Tensor] = []
        self._copies: list[Tensor] = []

    def learn_from(self, record: StepRecord, batch: Any) -> None:
        """Begin to compare a full record with what its step leaves."""
        self.is_safe = self.is_safe and _is_plain(batch) and not record.obstacle
        if self.is_safe:
            self._stream = record.snapshot.random
            self._tensors, self._copies = _tensors_of(batch), _tensors_of(record.batch)

    def after_step(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None and stream.has_python_drawn():
            self.is_safe = False

    def before_next_step(self) -> None:
        """Compare by value and this late, since NumPy or a loader may write to the same memory."""
        if self._tensors:
            self.is_safe &= all(map(torch.equal, self._tensors, self._copies))
            self._tensors, self._copies = [], []

    def follow(self, parts: list[Saved]) -> None:
        """Choose what to copy. Most parts are a module's empty registries of hooks."""
        self._empty = [part for part in parts if _is_empty_dict(part.owner)]
        self._registries = [part.owner for part in self._empty]
        # Only the owners are kept, since an old copy would keep the user's objects alive.
        others = [part for part in parts if not _is_empty_dict(part.owner)]
        self._owners = [(type(part), part.owner) for part in others]
        self._copiers = [part.copier() for part in others]

    def start(self, step: Step, batch: Any) -> LightStart | None:
        """Return `None` for a batch that must be copied after all."""
        kind = type(batch)
        if kind is Tensor:
            tensors = [batch]
        elif kind in (list, tuple, dict):
            batch = kind(batch)
            tensors = list(batch.values()) if kind is dict else batch
        else:
            return None
        versions = [t._version for t in tensors if type(t) is Tensor and not t.requires_grad]
        if len(versions) < len(tensors) or any(self._registries):
            return None
        copies = [copy() for copy in self._copiers]
        start = step, batch, tensors, versions, copies, torch.default_generator.get_state()
        return tuple.__new__(LightStart, start)

    def completed(self, start: LightStart, position: Position) -> StepRecord:
        pairs = zip(self._owners, start.copies, strict=True)
        parts = [kind.from_copy(owner, copy) for (kind, owner), copy in pairs]
        random = RandomState(None, None, start.random, CPU, None)
        snapshot = Snapshot(parts + self._empty, (), random)
        record = StepRecord(position, start.step, start.batch, CPU, snapshot)
        if start.is_edited():  # a rerun would take the step's own NaN for a bad input
            record.batch, self.is_safe = None, False
            record.obstacle = "it is the first to edit its batch in place, and no copy was kept"
        return record


def _tensors_of(batch: Any) -> list[Tensor]:
    if isinstance(batch, Tensor):
        return [batch]
    return list(batch.values() if isinstance(batch, dict) else batch)


def _is_plain(batch: Any) -> bool:
    return type(batch) in (Tensor, list, tuple, dict) and all(
        type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
        for leaf in _tensors_of(batch)
    )


def _is_empty_dict(value: Any) -> bool:
    return type(value) in (dict, OrderedDict) and not value
