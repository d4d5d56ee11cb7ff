"""Compare the validation samples with the training samples, by their fingerprints."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_guard.compat.devices import is_capturing
from lightning_guard.engine.batches.dataset_rows import RowFinder, loaders_by_place
from lightning_guard.engine.batches.layout import sample_axes
from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.engine.monitor import Monitor
from lightning_guard.engine.runner import Runner
from lightning_guard.engine.schedule import is_power_of_two
from lightning_guard.engine.step import Step
from lightning_guard.findings.fields import Phase
from lightning_guard.observe.elements import is_plain
from lightning_guard.observe.losses.calls import LossCall
from lightning_guard.observe.losses.monitor import LossMonitor

MOST_SAMPLES = 32_768
"""The limit for training and for each validation loader, over all ranks, at 16 bytes a sample."""
_MOST_LOADERS, _MOST_ELEMENTS = 8, 512
_FEWEST_NUMBERS = 4
_RICH_COLUMNS, _RICH_VALUES = 4, 16
_NOT_COMPARED = "Validation's samples were not compared with training's."


class SampleFingerprints(NamedTuple):
    """The first samples of a loader.

    Attributes:
        rows: Each one's index in its dataset, or -1.
        share: Of all that the loader has delivered in its first pass.
        is_continuous: They have so many possible values that no two are equal by chance.
    """

    fingerprints: NDArray[np.int64]
    rows: NDArray[np.int64]
    share: float
    is_continuous: bool


class Splits(NamedTuple):
    """The samples of training and of each validation loader, from all ranks."""

    training: SampleFingerprints
    validation: list[SampleFingerprints]


class _Reader:
    """Reduces one loader's samples to fingerprints on their own device, without a sync.

    Attributes:
        axes: The members that make up a sample, by place. Validation takes those of training.
    """

    def __init__(self, room: int, axes: dict[str, int] | None = None) -> None:
        self.axes = axes
        self.count = self.batches = 0
        self._rows = np.full(room, -1)
        self._fingerprints: Tensor | None = None
        self._is_continuous = False

    @property
    def is_full(self) -> bool:
        return self.count == len(self._rows)

    def add(self, batch: Any, finder: RowFinder, loader_idx: int | None) -> None:
        if self.is_full:
            return
        if self.axes is None:
            self.axes = sample_axes(batch)
        members = tensor_leaves(batch)
        found = {
            place: member.detach().movedim(axis, 0)
            for place, axis in self.axes.items()
            if is_plain(member := members.get(place)) and member.ndim > axis and member.numel()
        }
        if len(found) < len(self.axes) or len(sizes := set(map(len, found.values()))) != 1:
            return
        size = sizes.pop()
        rows = finder.rows_of(list(range(size)), size, next(iter(found)), loader_idx)
        indices = rows.indices if rows and type(rows.indices[0]) is int else [-1] * size
        if self._fingerprints is None:
            if loader_idx is None and size >= _FEWEST_NUMBERS:
                # A member that only numbers the rows would tell two copies of a sample apart.
                numbers = [indices, rows and rows.underlying]
                kept = {p: x for p, x in found.items() if x.ndim > 1 or x.tolist() not in numbers}
                found = kept or found
                self.axes = {place: self.axes[place] for place in found}
            self._is_continuous = any(map(_is_continuous, found.values()))
            first = next(iter(found.values()))
            with torch.inference_mode(False):
                self._fingerprints = first.new_zeros(len(self._rows), dtype=torch.long)
        end, device = min(self.count + size, len(self._rows)), self._fingerprints.device
        new = torch.stack([_fingerprints(each).to(device) for each in found.values()]).sum(0)
        self._fingerprints[self.count : end] = new[: end - self.count]
        self._rows[self.count : end] = (indices * size)[: end - self.count]
        self.count, self.batches = end, self.batches + 1

    def samples(self, batches: int) -> SampleFingerprints:
        kept = torch.zeros(0).long() if self._fingerprints is None else self._fingerprints
        fingerprints, rows = kept[: self.count].cpu().numpy(), self._rows[: self.count]
        share = min(self.batches / max(batches, 1), 1) if self.is_full else 1
        return SampleFingerprints(fingerprints, rows, share, self._is_continuous)


class SplitMonitor(Monitor):
    """Observes `Splits` on rank zero, from the first epoch and the first validation."""

    def __init__(self, runner: Runner, losses: LossMonitor) -> None:
        super().__init__(runner)
        self._losses, self._is_compared = losses, True
        self._room = max(MOST_SAMPLES // self.ranks.world_size, 64)
        self._finder = runner.cleanup.enter_context(RowFinder.shared(self.host))
        self._training, self._validation = _Reader(self._room), dict[int, _Reader]()
        self._evaluations = self._loader_idx = self._first_epoch = self._last_batch = 0

    @property
    def remark(self) -> str:
        return "" if self._is_compared else _NOT_COMPARED

    def loader_opened(self, loader: Any) -> None:
        self._finder.tap(loader)

    def phase_changed(self, phase: Phase) -> None:
        self._finder.release_replaced_loaders()

    def training_started(self) -> None:
        if not self.host.may_validate or self.host.overfits_on_purpose:
            self.runner.remove(self)

    def evaluation_started(self) -> None:
        self._evaluations += bool(self.counts.batches)

    def evaluation_batch_started(self, batch_idx: int, loader_idx: int) -> None:
        self._loader_idx = loader_idx

    def step_started(self, step: Step, batch: Any) -> None:
        if step.draws_batches or is_capturing(self.host.device):
            return
        if step.is_training and not self._first_epoch:
            if self._last_batch != self.counts.batches:  # LBFGS runs several steps for a batch
                self._training.add(batch, self._finder, None)
            self._last_batch = self.counts.batches
        elif not step.is_training and self._evaluations == 1 and self._loader_idx < _MOST_LOADERS:
            if self._loader_idx not in self._validation:
                self._validation[self._loader_idx] = _Reader(self._room, self._training.axes)
            self._validation[self._loader_idx].add(batch, self._finder, self._loader_idx)

    def batch_ended(self, batch: Any) -> None:
        if self._first_epoch or self._training.is_full:
            self.pause(math.inf)

    def evaluation_ended(self) -> None:
        if self.host.evaluates_together and is_power_of_two(self._evaluations):
            self._compare(is_last=bool(self._first_epoch))

    def epoch_ended(self) -> None:
        if not self._first_epoch:
            self._first_epoch = self.counts.batches
            self._compare(is_last=self.host.evaluates_together and self._evaluations > 0)

    def training_ended(self) -> None:
        self._compare(is_last=True)

    def _compare(self, *, is_last: bool) -> None:
        batches = self._first_epoch or self.counts.batches
        validation = {n: reader.samples(0) for n, reader in self._validation.items()}
        sent = self._training.samples(batches), validation
        # Of the ranks that hold parts of one model, one speaks for all.
        speakers = dict(self.ranks.collect((self.host.parallelism.data_rank, sent))).values()
        if is_last:
            self.runner.remove(self)
        self._is_compared = all(len(each.rows) for each in validation.values())
        self._is_compared &= not validation or self._uses_all_samples(batches)
        if speakers and validation and self._is_compared:
            loaders = [_joined([own[n] for _, own in speakers if n in own]) for n in validation]
            self.runner.observe(Splits(_joined([training for training, _ in speakers]), loaders))

    def _uses_all_samples(self, batches: int) -> bool:
        """Say whether training uses whole batches. On a graph, masks split one shared batch."""
        calls = self._losses.early.calls if self._losses.early else []
        counts = [each.rows - _masked_rows(each) for each in calls]
        size = self._training.count // max(self._training.batches, 1)
        if counts:
            return max(counts) >= size
        # A loss that is written by hand does not show what it uses, and a forecaster's steps cut
        # different windows from the same series.
        return batches > 1 and self._datasets("train").isdisjoint(self._datasets("validation"))

    def _datasets(self, phase: Phase) -> set[int]:
        loaders = loaders_by_place(self.host.loaders(phase))
        return {id(getattr(loader, "dataset", loader)) for _, loader in loaders}


def _joined(parts: list[SampleFingerprints]) -> SampleFingerprints:
    fingerprints, rows, shares, _ = zip(*parts, strict=True)
    return SampleFingerprints(
        np.concatenate(fingerprints), np.concatenate(rows), min(shares), parts[0].is_continuous
    )


def _fingerprints(samples: Tensor) -> Tensor:
    """Return a number for each sample that does not depend on the padding after it."""
    rows = samples.reshape(len(samples), -1)
    if samples.ndim == 2 and rows.shape[1] > 1 and not rows.is_floating_point():
        is_before_padding = (rows != rows[:, -1:]).flip(1).cumsum(1).flip(1) > 0
        rows = (rows.long() + 1) * is_before_padding
    rows = rows[:, :: rows.shape[1] // _MOST_ELEMENTS + 1 | 1].float().contiguous()
    return (rows.view(torch.int32) * _factors(rows.device)[: rows.shape[1]]).sum(1)


@cache
def _factors(device: torch.device) -> Tensor:
    odd_numbers = np.random.default_rng(0).integers(2**62, size=_MOST_ELEMENTS) | 1
    return torch.from_numpy(odd_numbers).to(device)


def _is_continuous(samples: Tensor) -> bool:
    if not samples.is_floating_point():
        return False
    rows = samples.reshape(len(samples), -1)
    ordered = rows[:, :: rows.shape[1] // _MOST_ELEMENTS + 1].float().sort(0).values
    values = (ordered.diff(dim=0) != 0).sum(0) + 1
    rich_columns = int((values >= min(_RICH_VALUES, len(rows) / 2)).sum())
    return rich_columns >= _RICH_COLUMNS * max(_RICH_VALUES // len(rows), 1)


def _masked_rows(call: LossCall) -> int:
    """Count the rows that have a label, and that a mask keeps out of the loss."""
    if "counted" not in call:
        return 0
    return int((~call["counted"] & (call["classes"] != call.ignore_index)).sum())
