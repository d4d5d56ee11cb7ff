"""How a run's loss has developed, and whether its predictions have come to fit their targets."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median

from lightning_guard.observe.losses.collapse import Collapse
from lightning_guard.observe.losses.fit import Fit

_MOST_POINTS, _SMOOTHING = 256, 5
_SHARE_GIVEN_BACK = 0.7
_MINOR_SHARE = 0.1
"""A smaller term of the loss says nothing about the model as a whole."""


@dataclass
class Progress:
    """What the samples so far have shown.

    Attributes:
        losses: The step's loss now and then, each with its global step. Old ones are thinned out.
        fits: One for each line that calls a loss, and one for a loss that is written by hand.
        is_learning: The latest comparisons showed a gain, and the loss has not risen since.
        learned_loss: The lowest level of the loss while that was so.
        is_due: The run has had its time, so a fit that fails now is a fault.
        rate: The learning rate; `warmed_up_at` is the last step at which it reached a new peak.
        weight_change: How far the weights have moved, over their size at the start.
        collapse: Where differences between the samples vanish. Is measured once a fit fails.
    """

    losses: list[tuple[int, float]] = field(default_factory=list)
    fits: dict[Hashable, Fit] = field(default_factory=dict)
    is_learning: bool = False
    learned_loss: float | None = None
    is_due: bool = False
    rate: float = 0.0
    warmed_up_at: int = 0
    weight_change: float | None = None
    collapse: Collapse | None = None
    _peak_rate: float = 0.0

    @property
    def first(self) -> float:
        return self.losses[0][1]

    @property
    def level(self) -> float:
        """The median of the latest losses."""
        return median(loss for _, loss in self.losses[-_SMOOTHING:])

    @property
    def major_fits(self) -> list[Fit]:
        return [fit for fit in self.fits.values() if fit.share >= _MINOR_SHARE]

    @property
    def main_fit(self) -> Fit | None:
        """The fit that the run is judged by: the best, since an adversarial loss never learns."""
        fits = [fit for fit in self.major_fits if len(fit.comparisons) > 1]
        return max(
            fits, key=lambda fit: (fit.is_learning, fit.can_fail, fit.gain()[0]), default=None
        )

    @property
    def is_failing(self) -> bool:
        fits = [fit for fit in self.major_fits if fit.can_fail]
        has_both_signs = len({sign for fit in self.fits.values() for sign in fit.signs}) > 1
        if self.is_learning or has_both_signs or not fits:
            return False
        if self.learned_loss is None:
            # A loss that is written by hand may have further terms, which need no labels.
            if None in self.fits and self.level < _MINOR_SHARE * self.first:
                return False
            return all(fit.is_failing for fit in fits)
        # Predictions may still be related to their targets, and yet be worse than a guess.
        are_lost = (
            fit.is_failing or 2 * self.learned_loss < (fit.guess or -1) < fit.own() for fit in fits
        )
        return all(are_lost) and not any(fit.is_recovering for fit in fits)

    def in_words(self) -> str:
        if len(self.losses) < 2:
            return ""
        # A median over more than the last tenth would lag behind a loss that is still falling.
        since = 0.9 * self.losses[-1][0] + 0.1 * self.losses[0][0]
        latest = [loss for step, loss in self.losses[-3 * _SMOOTHING :] if step >= since]
        last, fit = median(latest or [self.level]), self.main_fit
        verb = "fell" if last < self.first else "went"
        guess = f"; guessing gives {_figure(fit.guess)}" if fit and fit.guess else ""
        return f"The loss {verb} from {_figure(self.first)} to {_figure(last)}{guess}."

    def add_loss(self, step: int, loss: float, rate: float) -> bool:
        """Return whether the loss has just given back most of what the run had learned."""
        self.losses.append((step, loss))
        if len(self.losses) > _MOST_POINTS:
            del self.losses[1 : _MOST_POINTS // 2 : 2]
        if rate > self._peak_rate:
            self._peak_rate, self.warmed_up_at = rate, step
        self.rate = rate
        if not self.is_learning or self.learned_loss is None:
            return False
        self.learned_loss = best = min(self.learned_loss, self.level)
        margin = max(_SHARE_GIVEN_BACK * (self.first - best), abs(best) / 2)
        self.is_learning = self.level <= best + margin
        if not self.is_learning:
            self.fits.clear()
        return not self.is_learning

    def judge_fits(self) -> None:
        self.is_learning = bool(self.losses) and any(f.is_learning for f in self.major_fits)
        if self.is_learning:
            self.learned_loss, self.is_due, self.collapse = self.level, False, None


def _figure(loss: float) -> str:
    return f"{loss:.2f}" if 0.1 <= abs(loss) < 1000 else f"{loss:.3g}"
