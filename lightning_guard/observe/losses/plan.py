"""When a run's predictions are compared with other samples' targets."""

import math

from lightning_guard.engine.host import Host
from lightning_guard.observe.losses.fit import LONGEST_WINDOW, WINDOW
from lightning_guard.observe.losses.progress import Progress

EARLY_BATCHES = (2, 5, 12)
"""The objective is examined in these. The first batch only shows whether the step is compiled."""
_FIRST_HAND_WRITTEN = 32
_EARLIEST_WINDOW, _SHARE_OF_RUN, _UPDATES_AFTER_WARM_UP = 260, 0.75, 2000
_SAMPLES_OF_WARM_UP = 4


class ComparisonPlan:
    """Comparisons come ever more rarely, apart from windows in which every batch has one.

    A first window serves a run that ends without notice. The verdict is due after a second one.

    Attributes:
        has_begun_window: Enough comparisons for a verdict have been made, or are under way.
    """

    def __init__(self, host: Host, progress: Progress) -> None:
        self._host, self._progress = host, progress
        self.has_begun_window = self._is_final_window = False
        self._next, self._left, self._extra = float(EARLY_BATCHES[0]), 0, 0

    def next_batch(self) -> float:
        """Return the number of the batch that is compared next. It may have passed."""
        step, progress = self._host.global_step, self._progress
        if progress.is_learning:
            return math.inf
        if step >= _EARLIEST_WINDOW and not (self._is_final_window or self._left):
            is_late = (self._host.progress or 0) >= _SHARE_OF_RUN and not self._is_warming_up
            if is_late or step >= progress.warmed_up_at + _UPDATES_AFTER_WARM_UP:
                self.begin_final_window()
            elif not self.has_begun_window:
                self.has_begun_window, self._left = True, WINDOW
        return 0 if self._left else self._next

    def batches_until_next(self, batch: int) -> float:
        """Return in how many batches the next comparison may come, at the earliest."""
        to_window = _EARLIEST_WINDOW - self._host.global_step
        return min(self.next_batch() - batch, to_window if to_window > 0 else math.inf)

    def begin_final_window(self) -> None:
        self.has_begun_window = self._is_final_window = True
        self._left, self._extra = WINDOW, LONGEST_WINDOW - WINDOW

    def note_comparison(self, batch: int, *, needs_rerun: bool) -> None:
        progress = self._progress
        if self._left:
            self._left -= 1
            progress.is_due |= self._is_final_window and not self._left
        parts = 24 if progress.is_due else 3 if needs_rerun else 4  # a finding may be withdrawn
        self._next = max(batch + batch // parts, EARLY_BATCHES[-1])

    def note_result(self, batch: int) -> None:
        """Compare the next batch too, if that may settle the question."""
        progress, fit = self._progress, self._progress.main_fit
        if progress.is_learning:
            self._left = 0
        elif progress.is_due and self._extra and not progress.is_failing:
            self._next, self._extra = batch, self._extra - 1
        elif fit and fit.is_promising and batch > EARLY_BATCHES[-1]:
            self._next = batch

    def note_hand_written(self) -> None:
        """Put off the comparisons of a hand-written loss, so that a short run has no reruns."""
        self._next = max(self._next, _FIRST_HAND_WRITTEN)

    def end(self) -> None:
        """Make the verdict due at the end of a run, if a whole window has been compared."""
        if self.has_begun_window and not (self._left or self._is_warming_up):
            self._progress.is_due = True

    @property
    def _is_warming_up(self) -> bool:
        latest = self._progress.losses[-_SAMPLES_OF_WARM_UP:]
        return bool(latest) and self._progress.warmed_up_at >= latest[0][0]
