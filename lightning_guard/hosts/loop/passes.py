"""A loop's epochs and evaluations, as far as its steps and the loaders that it hands over tell."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_guard.engine.batches.tree import tensor_leaves
from lightning_guard.findings.fields import Phase
from lightning_guard.hosts.loop.accelerate import (
    batches_read_ahead,
    is_accelerates_last,
    without_accelerate,
)
from lightning_guard.hosts.loop.host import LoopHost
from lightning_guard.hosts.loop.private import without_fabric


@dataclass
class _Pass:
    """One iteration over a loader.

    Attributes:
        used: How many of the `drawn` batches had been drawn at the latest step.
        is_in_step: Each batch has got a step before the next was drawn.
    """

    loader: Any
    latest: Any = None
    drawn: int = 0
    used: int = 0
    is_in_step: bool = True
    is_over: bool = False

    @property
    def lag(self) -> int:
        """How many batches the DataLoader has yielded since that of the latest step."""
        return self.drawn - self.used + batches_read_ahead(self.loader)


class Passes:
    """Keeps the host's phase, epoch and batch counts.

    The checks wait for the other ranks at the end of a training batch and of an evaluation. Where
    a rank may evaluate alone, an evaluation therefore sends neither of these events.

    Args:
        settle: Ends the open training batch if it can, and returns whether none is open.
    """

    def __init__(
        self, host: LoopHost, send: Callable[..., None], settle: Callable[[], bool]
    ) -> None:
        self._host, self._send, self._settle = host, send, settle
        self._passes: dict[Phase, _Pass] = {}
        self._stepped: _Pass | None = None
        self._epoch: _Pass | None = None
        self._has_trained = self._is_in_epoch = self._is_evaluating = False
        self._has_parallel_passes, self._evaluated = False, 0

    def follow(
        self, loader: Any, phase: Phase, batches: Iterable[Any] | None = None, skipped: int = 0
    ) -> Iterator[Any]:
        """Begin a pass over a loader, and return its iterator, which may be given as `batches`."""
        host = self._host
        self._passes[phase] = own = _Pass(loader, drawn=skipped, used=skipped)
        is_settled = (phase == "train" or host.evaluates_together) and self._settle()
        host.loader_lag = None  # the earlier pass's rows are lost
        self.end_evaluation()
        if is_settled and phase == "train":
            self._end_epoch()
        elif is_settled:
            self._leave_training()
        self.open(loader, phase)
        if is_settled and phase == "train":
            self._start_epoch()
        was, host.phase = host.phase, phase  # the checks note each new iterator's phase
        try:
            return self._draw(iter(loader if batches is None else batches), own, phase)
        finally:
            host.phase = was

    def open(self, loader: Any, phase: Phase) -> None:
        """Show the checks a loader, before it makes an iterator."""
        host, bare = self._host, without_accelerate(without_fabric(loader))
        if host.loaders(phase) is not bare:
            host.loaders_in_use[phase], was, host.phase = bare, host.phase, phase
            self._send("loader_opened", bare)
            host.phase = was

    def start_training_batch(self, batch: Any) -> bool:
        """Return whether the batch is new, and not one that the loop takes for a second step."""
        host, own = self._host, self._passes.get("train")
        self.end_evaluation()
        if own is not self._epoch or not self._has_trained:
            self._start_epoch()
        host.total_batch_idx += 1
        used = own.used if own else 0
        self._match(batch, own)
        host.is_window_cut_short = own is not None and is_accelerates_last(own.loader)
        host.batch_idx = host.total_batch_idx if own is None else own.used - 1
        return own is None or own.used > used

    def start_evaluation_batch(self, batch: Any) -> int:
        """Return the batch's number in its evaluation."""
        self._leave_training()
        if not self._is_evaluating:
            self._is_evaluating, self._evaluated = True, 0
            self._send("evaluation_started")
        self._evaluated += 1
        self._match(batch, self._passes.get("validation"))
        return self._evaluated - 1

    def end_evaluation(self) -> None:
        host = self._host
        if host.phase != "train":
            if self._is_evaluating and host.evaluates_together:
                self._send("evaluation_ended")
            self._is_evaluating, host.phase, host.loader_lag = False, "train", None
            self._send("phase_changed", "train")

    def end(self) -> None:
        self._end_epoch()
        if self._has_trained:
            self._send("training_ended")

    def _draw(self, iterator: Iterator[Any], own: _Pass, phase: Phase) -> Iterator[Any]:
        host = self._host
        for own.latest in iterator:
            self._has_parallel_passes |= own is not self._passes[phase]  # as in `zip`
            own.is_in_step &= own.used == own.drawn
            own.drawn += 1
            host.drawn_batches += 1
            if own is self._stepped and host.loader_lag is not None:
                host.loader_lag = own.lag
            yield own.latest
        own.latest, own.is_over = None, True
        if own is not self._passes[phase]:
            return
        if phase != "train":
            self.end_evaluation()
        elif self._settle():
            host.is_last_batch = True
            self._end_epoch()

    def _match(self, batch: Any, own: _Pass | None) -> None:
        """Work out which of the loader's batches a step has. If that is unclear, name no rows."""
        host, self._stepped = self._host, own
        if own is None:
            host.loader_lag = None
        elif host.batches_ahead is not None:
            own.used = own.drawn - host.batches_ahead
            host.loader_lag = own.lag
        else:
            is_unclear = own.is_over or self._has_parallel_passes
            is_latest = not is_unclear and (own.is_in_step or _share_a_tensor(batch, own.latest))
            own.used = own.drawn
            host.loader_lag = own.lag if is_latest else None

    def _start_epoch(self) -> None:
        """Start the epoch of the latest pass, and training itself if this is the first."""
        host = self._host
        self._end_epoch()
        if self._has_trained:
            host.epoch += 1
        else:
            self._has_trained = True
            self._send("training_started")
        self._epoch, self._is_in_epoch, host.is_last_batch = self._passes.get("train"), True, False
        self._send("epoch_started")

    def _end_epoch(self) -> None:
        self.end_evaluation()
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._send("epoch_ended")
            self._host.scalars.send()

    def _leave_training(self) -> None:
        if self._host.phase == "train":
            self._host.phase = "validation"
            self._send("phase_changed", "validation")


def _share_a_tensor(batch: Any, other: Any) -> bool:
    own, others = (set(map(id, tensor_leaves(each).values())) for each in (batch, other))
    return not own.isdisjoint(others)
